"""New weights for a model that is being served: `reload_weights`, and the weight updates of RL training.

vLLM builds each layer again and copies the result into the tensors that compiled code and CUDA graphs read.
A layer checks for itself that the result fits them. This module has what needs the whole model. There is no
room for the old weights, so a failure is entered in a ledger, by which `gate.py` stops requests.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.model_executor.layers.linear import StackedColumnParallelLinear
from vllm.model_executor.model_loader.reload import initialize_layerwise_reload
from vllm.model_executor.model_loader.reload.direct import direct_reload_active

from ...compat import reloading
from ...compat.meta import Blueprint
from ...compat.patches import RELOADS
from ...compat.releases import lora_infix
from ...errors import NAME, RESTART, damaged, listed, logger
from ...layers.base import methods_of
from ...layers.head import byte_heads
from ...layers.linear import W4A8LinearMethod
from ...loading.stream import Stream, Tensors
from ...model_patches.hoist import unlike_consumers
from ..activations import check_activations_still_safe
from . import checks
from .attempt import Attempt
from .ledger import Ledger
from .source import ReloadSource, is_from_files


class Reloads:
    """Stands in for two methods of one model, from the end of its first load."""

    def __init__(self, model: nn.Module, config: VllmConfig, blueprint: Blueprint, stream: Stream) -> None:
        self.model, self.stream, self.ledger = model, stream, Ledger()
        self.source = ReloadSource(config, blueprint, stream)
        self.methods, self.heads = methods_of(model), byte_heads(model)
        self.tracks, self.is_draft = blueprint.tracks, blueprint.is_draft
        self.start_mark = reloading.StartMark(model)
        self.attempt: Attempt | None = None  # the reload that is under way
        self.streamed = False  # tensors have come since the last reload ended
        self.from_files = False  # they are a whole checkpoint's
        self.fed = False  # some came during the engine's last call
        self.blind = False  # during that call, any tensor may have been written unseen
        for method in self.methods:
            method.reload_guard = self.guard
        for layer in model.modules() if self.tracks else ():
            if isinstance(linear := vars(layer).get("quant_method"), W4A8LinearMethod):
                linear.reload_guard = partial(self._guard_linear, layer)
        if self.methods:
            reloading.reload_layerwise(model)
        vars(model).update(load_weights=self.load_weights, process_weights_after_loading=self.finish)
        vars(model)[RELOADS] = self

    @property
    def under_way(self) -> bool:
        return bool(self.attempt) or self.start_mark.is_set() or direct_reload_active(self.model)

    @contextmanager
    def reloading(self, weights: Tensors, is_checkpoint_format: bool) -> Iterator[Tensors]:
        """Surrounds all that `reload_weights` writes."""
        with self.guard(), torch.no_grad():
            if self.under_way:
                self.abandon()
            self._reset()
            if not is_checkpoint_format:
                if is_from_files(weights):
                    raise ValueError(f"{NAME}: a folder is reloaded only with is_checkpoint_format=True")
                self.attempt = Attempt(self.model)
                weights = checks.in_kernel_format(weights, self.attempt)
            yield weights

    def load_weights(self, weights: Tensors, *args: Any, **kwargs: Any) -> Any:
        """A weight update calls this once for each chunk."""
        with self.guard():
            started = self.start_mark.take()
            if started and self.streamed:  # vLLM would count what a broken update brought towards this one
                self.blind = False
                self.abandon()
                initialize_layerwise_reload(self.model)
                self.start_mark.take()
            if not self.streamed:
                self._begin(weights, started)
            self.fed = True
            if not self.attempt:  # a loader is called with no reload around it
                self.blind = True
                self.ledger.commit(set(), complete=False)
            if not self.from_files:
                weights = checks.with_checked_shapes(weights, self.stream.plan.checkpoint)
            loaded = self.stream.load(self.model, weights, *args, **kwargs)
            if self.attempt:
                self.attempt.report(loaded, self.stream.filled)
            return loaded

    def _begin(self, weights: Tensors, layerwise: bool) -> None:
        self.from_files = is_from_files(weights)
        self.source.open(self.from_files)
        self.stream.filled.clear()
        self.stream.expert_infix = lora_infix(self.model)
        for layer in self.model.modules():
            if isinstance(layer, StackedColumnParallelLinear):
                layer.pop_missing_shards()  # of an earlier load
        if layerwise:
            if self.methods:
                checks.check_experts_have_not_moved(self.model)
            self.attempt = Attempt(self.model)
            self.attempt.watch()
        elif direct_reload_active(self.model):  # vLLM insists that such a reload replaces everything
            self.attempt = Attempt(self.model)
            self.attempt.copied = self.attempt.loadable()
        self.streamed = True

    def finish(self) -> None:
        with self.guard():
            self.stream.check_nothing_waits()
            written = self.attempt.written() if self.attempt else set()
            if self.attempt and self.tracks:
                self._check_complete(self.attempt, written)
            if own_hook := getattr(type(self.model), "process_weights_after_loading", None):
                own_hook(self.model)
            if norm := unlike_consumers(self.model):
                raise ValueError(
                    f"{NAME}: the layers that read {norm} no longer share their input scales. {RESTART}"
                )
            check_activations_still_safe(self.model)
        kept = [method.info.name for method in self.methods if not method.reloaded]
        if kept and self.streamed:
            logger.warning("%s: the reload had no tensors for %s", NAME, listed(kept))
        self.ledger.commit(written, complete=self.from_files and self.tracks)
        self.source.keep()
        self._reset()

    def _check_complete(self, attempt: Attempt, written: set[str]) -> None:
        checks.check_layers_are_whole(attempt, self.stream.plan.checkpoint)
        checks.check_nothing_was_lost(attempt, written)
        # A draft is lent some of its tensors.
        unchecked = self.from_files and not self.source.checked and not self.is_draft
        if unchecked and (missing := attempt.loadable() - written):
            damaged(f"the checkpoint has nothing for {listed(sorted(missing))}")

    @contextmanager
    def guard(self) -> Iterator[None]:
        """After a failure vLLM would leave layers without weights, and mix this reload into the next."""
        self._outdate_heads()
        try:
            yield
        except BaseException:
            self.abandon()
            self.source.go_back(self.source.kept)
            raise

    @contextmanager
    def _guard_linear(self, layer: nn.Module) -> Iterator[None]:
        """vLLM rebuilds a layer without its bias, which would stay the old one."""
        with self.guard():
            check_bias(layer, came=reloading.reload_has_brought(layer, "bias"))
            yield

    def start_call(self, in_update: bool) -> None:
        """The engine is about to call its workers. What earlier calls did stands."""
        self._outdate_heads()
        self.ledger.recent.clear()
        self.source.settled = self.source.kept
        self.fed = False
        # Some transfers write in place, with no reload around them.
        self.blind = direct_reload_active(self.model) or (in_update and not self.under_way)

    def disown(self) -> None:
        """That call has failed, here or on another rank."""
        self.abandon()
        self.ledger.fail(self.ledger.recent)
        self.source.go_back(self.source.settled)

    def abandon(self) -> None:
        written = self.attempt.written() if self.attempt else set()
        if self.blind or direct_reload_active(self.model):
            written |= Attempt(self.model).loadable()
        self.ledger.fail(written)
        reloading.abandon_reload(self.model)
        self._reset()

    def discard(self, dropped: Callable[[Tensor], bool]) -> None:
        """These tensors are about to lose their values."""
        self._outdate_heads()
        found = Attempt(self.model)
        self.ledger.discarded |= {name for name in found.loadable() if dropped(found.tensors[name])}

    def _outdate_heads(self) -> None:
        """They are rounded again when they are next used, however the new weights came."""
        for head in self.heads:
            head.stale = True

    def _reset(self) -> None:
        self.attempt, self.streamed, self.from_files, self.blind = None, False, False, False
        self.stream.forget()
        for method in self.methods:
            method.forget_reload()


def check_bias(layer: Any, came: bool) -> None:
    """For a quantized linear, at the end of its load. `came` is whether any part of its bias did."""
    missing = layer.pop_missing_shards() if isinstance(layer, StackedColumnParallelLinear) else []
    for part, module in layer.quant_method.stagings[""].parts.items():
        if layer.bias is not None and (not came or f"bias.{part}" in missing):
            damaged(f"the checkpoint lacks {module}.bias")
