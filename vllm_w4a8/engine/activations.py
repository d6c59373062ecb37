"""Gives each layer whose activations are only our default the fastest that are safe for it."""

from typing import Any

import torch
from torch import nn
from vllm.distributed import GroupCoordinator, get_ep_group, get_tp_group

from ..errors import NAME
from ..kernels.quant_types import FP8
from ..layers.base import W4A8Method, methods_of
from ..layers.moe import W4A8MoEMethod
from ..layers.outliers import LIMITS, Outlier
from ..layers.producers import producers_of

# Training moves a ratio slowly. One that started just under its limit must not end the run by crossing it.
_RELOAD_MARGIN = 1.5


def await_all_weights(model: nn.Module) -> None:
    """Before loading. A layer's layout depends on its activations, and so on weights that may come later."""
    methods = methods_of(model)
    if any(method.adapts for method in methods):
        for method in methods:
            method.measures, method.waits = True, method.adapts


def choose_activations(model: nn.Module) -> None:
    """After loading, on every rank: choose for the layers that wait, and build them."""
    layers: dict[str, Any] = {
        name: layer
        for name, layer in model.named_modules()
        if isinstance(method := vars(layer).get("quant_method"), W4A8Method) and method.waits
    }
    if not layers:
        return
    methods = {name: layer.quant_method for name, layer in layers.items()}
    for name, producers in producers_of(model, layers).items():
        methods[name].producers = producers
    found = _worst_of(get_tp_group(), {name: method.predicted() for name, method in methods.items()})
    if balanced := [name for name, m in methods.items() if isinstance(m, W4A8MoEMethod) and m.balanced]:
        # Experts move between ranks through one buffer for all layers.
        worst = _worst_of(get_ep_group(), {"": max(found[name] for name in balanced)})[""]
        found |= dict.fromkeys(balanced, worst)
    for name, layer in layers.items():
        methods[name].settle(layer, found[name])


def _worst_of(group: GroupCoordinator, found: dict[str, Outlier]) -> dict[str, Outlier]:
    ranks: list[Any] = [found] * group.world_size
    if group.world_size > 1:
        torch.distributed.all_gather_object(ranks, found, group.cpu_group)
    return {name: max(rank.get(name, own) for rank in ranks) for name, own in found.items()}


def check_activations_still_safe(model: nn.Module) -> None:
    """After a reload, which cannot change a layer's type. It judges this rank's share and asks no other."""
    for method in methods_of(model):
        if method.producers is None or method.wide:
            continue
        outlier, element = method.predicted(), method.scheme.activation.element
        if outlier.weighted > LIMITS[element] * _RELOAD_MARGIN:
            fp8_helps = method.settings.target.has(FP8) and outlier.weighted <= LIMITS[FP8]
            option = '"fp8"' if fp8_helps else f'"{str(element).lower()}" to accept the loss'
            raise ValueError(
                f"{NAME}: the new weights of {outlier.source} make one channel {outlier.ratio:,.0f} times "
                f"the median, which is too much for the {element} activations of {method.info.name}. "
                f'Start the engine from these weights, or with "activations": {option}.'
            )
