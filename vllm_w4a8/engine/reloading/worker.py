"""What the engine core runs on every worker, before and after a call that may change weights."""

from typing import Any, NamedTuple

from vllm.config import set_current_vllm_config

from ...compat.patches import RELOADS
from ...compat.reloading import discarded_by_sleep, draft_update_is_incomplete, end_update, model_in_update
from ...errors import listed
from .model import Reloads

_STARTS = ("reload_weights", "start_weight_update", "start_draft_weight_update")
_WRITES = (*_STARTS, "update_weights", "finish_weight_update")


class Call(NamedTuple):
    method: str | None  # None for a function
    from_files: bool = False  # for `reload_weights`
    path: str | None = None
    level: int = 0  # for `sleep`


class State(NamedTuple):
    """Of one worker's weights."""

    fault: str | None  # why they cannot answer
    failed: bool  # that is by a failure, not by sleep or an update that may yet finish
    changes: int


def _reloads_of(worker: Any) -> list[Reloads]:
    """The target's, and a draft's if it is under the flag."""
    models = worker.get_model(), worker.get_draft_model()
    return [reloads for model in models if (reloads := getattr(model, RELOADS, None))]


def prepare(worker: Any, call: Call) -> None:
    """No rank and no draft writes anything until this has returned on all."""
    for reloads in _reloads_of(worker):
        reloads.start_call(in_update=model_in_update(worker) is reloads.model)
        if call.method in _STARTS and (reloads.under_way or reloads.blind):  # one that was never finished
            reloads.abandon()
    if call.method in _STARTS:
        end_update(worker)
    if not (target := getattr(worker.get_model(), RELOADS, None)):
        return
    if call.from_files:
        with set_current_vllm_config(worker.vllm_config):
            target.source.check(call.path)
    # A draft without its weights only has its tokens rejected.
    elif call.method == "reset_weights":
        target.discard(lambda tensor: True)
    elif call.level == 2:
        target.discard(discarded_by_sleep(worker))


def disown(worker: Any, call: Call) -> None:
    """The call has failed on some rank, so what it wrote on this one is part of a mix."""
    for reloads in _reloads_of(worker):
        if call.method in _WRITES or reloads.ledger.recent or reloads.blind or reloads.fed:
            reloads.disown()
    if call.method in _WRITES:
        end_update(worker)


def state_of(worker: Any) -> State:
    found = _reloads_of(worker)
    missing = sorted(name for reloads in found for name in reloads.ledger.missing)
    failed, fault = any(reloads.ledger.failed for reloads in found), None
    stock_draft = not hasattr(worker.get_draft_model(), RELOADS)
    if failed:
        fault = f"a reload failed, and {listed(missing)} have not been replaced since"
    elif model_in_update(worker) is not None or any(reloads.under_way for reloads in found):
        fault = "a weight update has begun and is not finished"
    elif missing:
        fault = f"{listed(missing)} were discarded, and have not been reloaded"
    elif stock_draft and draft_update_is_incomplete(worker):
        fault, failed = "an update of the draft model failed", True
    return State(fault, failed, sum(reloads.ledger.changes for reloads in found))
