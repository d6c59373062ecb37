"""A layer's first load, and the later ones, which must fit the parameters that compiled code reads."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import nn

from ..errors import NAME, RESTART
from ..kernels.weights import WeightFormat
from ..loading.shard import Staging, set_optional
from ..planning.layers import LayerInfo


class Reloadable:
    def __init__(self, info: LayerInfo) -> None:
        self.info = info
        self.stagings: dict[str, Staging] = {}  # by their parameters' prefix
        self.layout: dict[str, tuple[torch.dtype, list[int]]] = {}  # the parameters after the first load
        self.reloaded = False  # by the reload that is under way
        self.reload_guard: Callable[[], AbstractContextManager[None]] = nullcontext

    def build(self, layer: nn.Module) -> None:
        """Turn the staged tensors into the parameters that the ops read. A reload does this again."""
        raise NotImplementedError

    def process_weights_after_loading(self, layer: nn.Module) -> None:
        if not self.layout:
            self.build(layer)
            self.layout = _layout_of(layer)
        # vLLM calls this twice for a layer that is quantized on load. A reload takes the parameters away.
        elif not all(hasattr(layer, name) for name in self.layout):
            with self.reload_guard():
                self.build(layer)
                self._check_layout(layer)
            self.reloaded = True

    def _check_layout(self, layer: nn.Module) -> None:
        """vLLM copies the new parameters into the old. It would cast or broadcast them, or drop one."""
        old, new = self.layout, _layout_of(layer)
        for name in new.keys() - old.keys():
            set_optional(layer, name, None)
        for name in old | new:
            if old.get(name) != new.get(name):
                raise ValueError(
                    f"{NAME}: the new weights of {self.info.name} need {new.get(name, 'no')} {name}, "
                    f"and the engine started with {old.get(name, 'none')}. {RESTART}"
                )

    def forget_reload(self) -> None:
        self.reloaded = False
        for staging in self.stagings.values():
            staging.arrived.clear()

    def check_same_format(self, first: WeightFormat, new: WeightFormat) -> None:
        if new.exact and not first.exact:
            raise ValueError(
                f"{NAME}: the new group scales of {self.info.name} are too uneven to fold, and the engine "
                'started with folded ones. Start it with "exact_scales": true, or from these weights.'
            )
        if new != first:
            raise ValueError(f"{NAME}: {self.info.name} was {first}, and is now {new}. {RESTART}")


def _layout_of(layer: nn.Module) -> dict[str, tuple[torch.dtype, list[int]]]:
    return {name: (p.dtype, list(p.shape)) for name, p in layer.named_parameters(recurse=False)}
