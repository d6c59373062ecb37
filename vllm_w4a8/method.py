"""What the linear and the MoE method have in common."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import nn
from vllm.logger import init_logger

from .activations import QUANT_KEYS
from .checkpoints.scheme import Kind, Scheme, Site
from .kernels import ops
from .kernels.variants import InputMap
from .kernels.weights import Int4Weight, WeightFormat
from .options import NAME
from .staging import Staging, set_optional, store_kernel_weight
from .vllm_internals import set_input_quant_key

# Under `vllm`, so that it is printed and configured with vLLM's own log.
logger = init_logger(f"vllm.{NAME}")

RESTART = "Start the engine from these weights."


class W4A8Method:
    """One layer's scheme, and what became of its weights."""

    def __init__(self, site: Site, scheme: Scheme, kernels: str, strict: bool, exact: bool = False) -> None:
        self.site, self.scheme = site, scheme
        self.kernels = kernels  # the option's value; `formats` say what "auto" came to
        self.reference = kernels == "reference"
        self.strict = strict  # a missing tensor is an error
        self.exact = exact  # even scales that would fold stay exact
        self.key = QUANT_KEYS[scheme.activation_dtype, scheme.static_input]
        self.uses_meta_device = scheme.quantize is not None
        self.formats: dict[str, WeightFormat] = {}  # of the INT4 weights, by their parameters' prefix
        self.weight_count = 0  # on this rank
        self.maps_inputs = False  # the input is scaled or reordered as it is quantized
        self.gathers = False  # and in a way that a norm cannot do
        self.notes: list[str] = []  # for the summary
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
                    f"{NAME}: the new weights of {self.site.name} need {new.get(name, 'no')} {name}, "
                    f"and the engine started with {old.get(name, 'none')}. {RESTART}"
                )

    def forget_reload(self) -> None:
        self.reloaded = False
        for staging in self.stagings.values():
            staging.arrived.clear()

    def prepare(self, layer: nn.Module, prefix: str, weight: Int4Weight, gated: bool = False) -> None:
        """Lay an INT4 weight out for the ops, and put it on the layer."""
        first = self.formats.get(prefix)  # if this is a reload, the format that compiled code expects
        exact = first.exact if first else self.exact
        prepared = ops.prepare(weight, self.scheme.activation_dtype, gated, self.kernels, exact)
        if first and prepared.format.exact and not first.exact:
            raise ValueError(
                f"{NAME}: the new group scales of {self.site.name} are too uneven to fold, and the engine "
                'started with folded ones. Start it with "exact_scales": true, or from these weights.'
            )
        if first and prepared.format != first:
            raise ValueError(f"{NAME}: {self.site.name} was {first}, and is now {prepared.format}. {RESTART}")
        store_kernel_weight(layer, prefix, prepared)
        self.formats.setdefault(prefix, prepared.format)
        if prepared.format.exact and not exact:
            matrix = f" ({prefix.rstrip('_')})" if self.site.kind is Kind.EXPERTS else ""
            logger.info(
                "%s: %s%s keeps exact group scales, which is slower: they are too uneven to fold",
                *(NAME, self.site.name, matrix),
            )

    def describe(self) -> str:
        """What the layer runs, for the start-up summary."""
        exact = ["exact scales"] if any(form.exact for form in self.formats.values()) else []
        return f"{self.scheme.describe(*exact, *self.notes)} on {' and '.join(self.backends())}"

    def keep_inputs(self, layer: nn.Module, inputs: InputMap) -> None:
        """Put the input's map on the layer. Only a producer that knows of it may quantize for the layer."""
        set_optional(layer, "input_order", inputs.order)
        set_optional(layer, "input_factors", inputs.factors)
        if self.layout:  # a reload must bring a map of the same shape, and the rest follows from that
            return
        self.maps_inputs, self.gathers = bool(inputs), inputs.gathers
        if inputs.order is not None:
            self.notes.append("reordered inputs")
        if inputs.factors is not None:
            self.notes.append("pre-quant scale" + (" for each expert" if len(inputs.factors) > 1 else ""))
        if inputs:
            set_input_quant_key(layer, None)

    def backends(self) -> list[str]:
        """What multiplies the layer's matrices. One with exact scales can differ from its neighbour."""
        return sorted({form.backend for form in self.formats.values()})


def methods_of(model: nn.Module) -> list[W4A8Method]:
    """Each once, although a wrapper may show its layer's."""
    methods = (getattr(layer, "quant_method", None) for layer in model.modules())
    return list(dict.fromkeys(method for method in methods if isinstance(method, W4A8Method)))


def _layout_of(layer: nn.Module) -> dict[str, tuple[torch.dtype, list[int]]]:
    return {name: (p.dtype, list(p.shape)) for name, p in layer.named_parameters(recurse=False)}
