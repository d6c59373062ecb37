"""New weights for a model that is being served: `reload_weights`, and the weight updates of RL training.

vLLM builds each layer again and copies the result into the tensors that compiled code and CUDA graphs read.
A layer checks for itself that the result fits them (`method.py`). This module has what needs the whole model.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from vllm.config import VllmConfig
from vllm.model_executor.layers.fused_moe import MoERunner, RoutedExperts
from vllm.model_executor.layers.linear import StackedColumnParallelLinear, UnquantizedLinearMethod
from vllm.model_executor.model_loader.reload import initialize_layerwise_reload

from .checkpoints.common import damaged
from .checkpoints.stream import Stream, Tensors
from .linear import W4A8LinearMethod
from .method import RESTART, logger, methods_of
from .model_patches.hoist import unlike_consumers
from .options import NAME
from .reload_source import ReloadSource
from .vllm_internals import abandon_reload, reload_has_brought, reload_layerwise, take_reload_start


class Reloads:
    """Stands in for two methods of one model, from the end of its first load."""

    def __init__(self, model: nn.Module, config: VllmConfig, stream: Stream) -> None:
        self.model, self.stream = model, stream
        self.source = ReloadSource(config, stream.checkpoint)
        self.methods = methods_of(model)
        # vLLM's switch for the check of missing tensors.
        self.tracks = config.load_config.model_loader_extra_config.get("enable_weights_track") is not False
        self.streamed = False  # tensors have come since the last reload ended
        for method in self.methods:
            method.reload_guard = self.guard
        for layer in model.modules() if self.tracks else ():
            if isinstance(linear := vars(layer).get("quant_method"), W4A8LinearMethod):
                linear.reload_guard = partial(self._guard_linear, layer)
        if self.methods:
            reload_layerwise(model)
        vars(model).update(load_weights=self.load_weights, process_weights_after_loading=self.finish)

    def load_weights(self, weights: Tensors, *args: Any, **kwargs: Any) -> Any:
        """A weight update calls this once for each chunk."""
        with self.guard():
            started = take_reload_start(self.model)
            if started and self.streamed:
                self._start_over()
            if not self.streamed:
                self.source.check(weights)
                self.stream.expert_infix = _lora_infix(self.model)
                _pop_missing_parts(self.model)  # of an earlier load
                if self.methods and started:
                    _check_experts_have_not_moved(self.model)
            self.streamed = True
            return self.stream.load(self.model, weights, *args, **kwargs)

    def finish(self) -> None:
        with self.guard():
            self.stream.check_nothing_waits()
            if self.tracks and self.streamed and (missing := _pop_missing_parts(self.model)):
                raise ValueError(f"{NAME}: the new weights lack {missing[0]}. Send all parts of that layer.")
            if own_hook := getattr(type(self.model), "process_weights_after_loading", None):
                own_hook(self.model)
            if norm := unlike_consumers(self.model):
                raise ValueError(
                    f"{NAME}: the layers that read {norm} no longer share their input scales. {RESTART}"
                )
        kept = [method.site.name for method in self.methods if not method.reloaded]
        if kept and self.streamed:
            more = f" and {len(kept) - 4} more" if len(kept) > 4 else ""
            logger.warning("%s: the reload had no tensors for %s%s", NAME, ", ".join(kept[:4]), more)
        self._reset()

    @contextmanager
    def guard(self) -> Iterator[None]:
        """After a failure vLLM would leave layers without weights, and mix this reload into the next."""
        try:
            yield
        except Exception:
            self._abandon()
            raise

    @contextmanager
    def _guard_linear(self, layer: nn.Module) -> Iterator[None]:
        """vLLM rebuilds a layer without its bias, which would stay the old one."""
        with self.guard():
            check_bias(layer, came=reload_has_brought(layer, "bias"))
            yield

    def _start_over(self) -> None:
        """An update broke off outside the model. vLLM would count what it brought towards this one."""
        self._abandon()
        initialize_layerwise_reload(self.model)
        take_reload_start(self.model)

    def _abandon(self) -> None:
        abandon_reload(self.model)
        if self.streamed:
            logger.warning_once(
                f"{NAME}: after a failed reload, old and new weights are mixed until the next"
            )
        self._reset()

    def _reset(self) -> None:
        self.streamed = False
        self.stream.waiting.clear()
        for method in self.methods:
            method.forget_reload()


def check_bias(layer: Any, came: bool) -> None:
    """For a quantized linear, at the end of its load. `came` is whether any part of its bias did."""
    missing = layer.pop_missing_shards() if isinstance(layer, StackedColumnParallelLinear) else []
    for part, module in layer.quant_method.stagings[""].parts.items():
        if layer.bias is not None and (not came or f"bias.{part}" in missing):
            damaged(f"the checkpoint lacks {module}.bias")


def _pop_missing_parts(model: nn.Module) -> list[str]:
    """Of the unquantized fused projections that came in part. vLLM fills the rest of those with zeros."""
    missing = []
    for name, layer in model.named_modules():
        if isinstance(layer, StackedColumnParallelLinear):
            parts = layer.pop_missing_shards()
            if isinstance(layer.quant_method, UnquantizedLinearMethod):
                missing += [f"{name}.{part}" for part in parts]
    return missing


def _lora_infix(model: nn.Module) -> str:
    """Once LoRA has wrapped the experts, vLLM passes over their tensors unless they have PEFT's names."""
    experts = (layer for layer in model.modules() if isinstance(layer, RoutedExperts))
    return next((layer.lora_base_layer_prefix for layer in experts), "")


def _check_experts_have_not_moved(model: nn.Module) -> None:
    """vLLM loads each expert into the place that it had at start-up."""
    for runner in model.modules():
        state = runner.eplb_state if isinstance(runner, MoERunner) else None
        if state is not None and (places := state.logical_to_physical_map) is not None:
            experts = torch.arange(len(places), device=places.device)[:, None]
            if ((places >= 0) & (places % len(places) != experts)).any():
                raise ValueError(f"{NAME} cannot reload weights once --enable-eplb has moved experts")
