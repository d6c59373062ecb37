"""Keeps requests from weights that are not one whole model.

CUDA graphs run no Python, and an error inside a step ends the engine. So the gate is in the engine core,
which sees every rank and every call to them, and it comes before the scheduler.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.core import EngineCore
from vllm.v1.executor.uniproc_executor import UniProcExecutor

from ...compat.requests import fail_requests, raise_failures, stand_in, turn_away
from ...errors import NAME, logger
from . import worker as reload_worker
from .frontend import Frontend
from .worker import Call, State


def guard_engine(engine: Any) -> None:
    if isinstance(engine, EngineCore):
        Gate(engine)
    elif isinstance(engine, AsyncLLM):
        Frontend(engine)
    else:
        raise_failures(engine)


class Gate:
    """Stands in for some methods of one engine core."""

    def __init__(self, core: Any) -> None:
        self.core, self.executor = core, core.model_executor
        self.own_refusal: str | None = None
        self.failed, self.changes = False, 0  # see `State`
        self.peer_refusal: str | None = None  # of any data-parallel engine, as the server last said
        self.last_call = Call(None)
        self.unsettled = False  # that call has failed, and the workers have not been told
        # In this process, a trainer can reach the model without the core.
        self.asks_each_step = isinstance(self.executor, UniProcExecutor)
        stand_in(self.executor, sleep=partial(self.sleep, self.executor.sleep))
        stand_in(
            core,
            collective_rpc=partial(self.collective_rpc, core.collective_rpc),
            add_request=partial(self.add_request, core.add_request),
            step=partial(self.step, core.step),
            step_with_batch_queue=partial(self.step, core.step_with_batch_queue),
            w4a8_health=self.health,
            w4a8_disown=self.disown,
            w4a8_refusal=lambda: self.own_refusal,
            w4a8_share=self.share,
        )

    @property
    def refusal(self) -> str | None:
        """What requests are told."""
        return self.own_refusal or self.peer_refusal

    def share(self, refusal: str | None) -> None:
        self.peer_refusal = refusal

    def collective_rpc(
        self,
        stock: Callable[..., Any],
        method: Any,
        timeout: float | None = None,
        args: Any = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        call = _describe(method, args, kwargs or {})
        return self._around(call, partial(stock, method, timeout, args, kwargs), timeout)

    def sleep(self, stock: Callable[[int], None], level: int = 1) -> None:
        asleep = "weights" in self.executor.sleeping_tags  # and so it does nothing
        self._around(Call("sleep", level=0 if asleep else level), partial(stock, level))

    def _around(self, call: Call, run: Callable[[], Any], timeout: float | None = None) -> Any:
        self._catch_up()
        self.last_call = call
        try:
            self.executor.collective_rpc(reload_worker.prepare, timeout, (call,))
            result = run()
        except TimeoutError:  # the workers are still busy, and the caller will not wait
            self.unsettled = True
            raise
        except BaseException:
            self.disown()
            raise
        self._ask()
        return result

    def disown(self) -> None:
        """Count the last call as failed on every rank."""
        self.unsettled = True
        self.executor.collective_rpc(reload_worker.disown, args=(self.last_call,))
        self._ask()
        self.unsettled = False

    def _catch_up(self) -> None:
        if self.unsettled:
            self.disown()
        elif self.asks_each_step:
            self._ask()

    def _ask(self) -> None:
        states: list[State] = self.executor.collective_rpc(reload_worker.state_of)
        fault = next(
            (state.fault for state in sorted(states, key=lambda s: not s.failed) if state.fault), None
        )
        failed, changes = any(state.failed for state in states), sum(state.changes for state in states)
        if not fault and changes != self.changes:
            if self._forget_old_model():
                self.changes = changes
            else:
                fault, failed = "the KV cache of the old weights could not be cleared", True
        self.own_refusal = fault and f"{NAME} does not answer, because {fault}. Reload the whole model."
        if failed and not self.failed:
            logger.error("%s", self.refusal)
        elif self.failed and not fault:
            logger.info("%s: the weights are whole again", NAME)
        self.failed = failed

    def _forget_old_model(self) -> bool:
        """Running requests are computed again. Whoever paused the engine has chosen what its caches keep."""
        if self.core.is_scheduler_paused():
            return True
        self.core.reset_encoder_cache()
        try:
            return self.core.reset_prefix_cache(reset_running_requests=True, reset_connector=True)
        except RuntimeError:  # blocks are on their way to or from another engine
            return False

    def add_request(self, stock: Callable[..., None], request: Any, request_wave: int = 0) -> None:
        refusal = None if self.core.is_scheduler_paused() else self.refusal
        if not (refusal and turn_away(self.core, request, refusal)):
            stock(request, request_wave)

    def step(self, stock: Callable[[], Any]) -> Any:
        """A paused scheduler has no unfinished requests, so those that it keeps wait for a repair."""
        self._catch_up()
        if self.refusal and self.core.scheduler.has_unfinished_requests():
            return fail_requests(self.core, self.refusal), False
        return stock()

    def health(self) -> str | None:
        """Why the engine is unwell. Sleep, and an update during a pause, are not faults."""
        self._catch_up()
        return self.refusal if self.failed or not self.core.is_sleeping() else None


def _describe(method: Any, args: Any, kwargs: dict[str, Any]) -> Call:
    if method == "reload_weights":
        given = dict(zip(("weights_iterator", "weights_path"), args, strict=False)) | kwargs
        return Call(method, given.get("weights_iterator") is None, given.get("weights_path"))
    if method == "sleep":
        return Call(method, level=args[0] if args else kwargs.get("level", 1))
    return Call(method if isinstance(method, str) else None)
