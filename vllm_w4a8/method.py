"""What the linear and the MoE method have in common."""

from torch import nn
from vllm.logger import init_logger

from .activations import QUANT_KEYS
from .checkpoints.scheme import Kind, Scheme, Site
from .kernels import ops
from .kernels.variants import InputMap
from .kernels.weights import Int4Weight, WeightFormat
from .options import NAME
from .staging import set_optional, store_kernel_weight
from .vllm_internals import set_input_quant_key

# Under `vllm`, so that it is printed and configured with vLLM's own log.
logger = init_logger(f"vllm.{NAME}")


class W4A8Method:
    """One layer's scheme, and what became of its weights."""

    def __init__(self, site: Site, scheme: Scheme, kernels: str, strict: bool) -> None:
        self.site, self.scheme = site, scheme
        self.kernels = kernels  # the option's value; `formats` say what "auto" came to
        self.reference = kernels == "reference"
        self.strict = strict  # a missing tensor is an error
        self.key = QUANT_KEYS[scheme.activation_dtype, scheme.static_input]
        self.uses_meta_device = scheme.quantize is not None
        self.formats: dict[str, WeightFormat] = {}  # of the INT4 weights, by their parameters' prefix
        self.weight_count = 0  # on this rank
        self.maps_inputs = False  # the input is scaled or reordered as it is quantized
        self.gathers = False  # and in a way that a norm cannot do
        self.notes: list[str] = []  # for the summary

    def prepare(self, layer: nn.Module, prefix: str, weight: Int4Weight, gated: bool = False) -> None:
        """Lay an INT4 weight out for the ops, and put it on the layer."""
        prepared = ops.prepare(weight, self.scheme.activation_dtype, gated=gated, kernels=self.kernels)
        store_kernel_weight(layer, prefix, prepared)
        self.formats[prefix] = prepared.format
        if prepared.format.exact:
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
        shared = inputs.shared()
        set_optional(layer, "input_order", shared.order)
        set_optional(layer, "input_factors", shared.factors)
        self.maps_inputs, self.gathers = bool(shared), shared.gathers
        if shared.order is not None:
            self.notes.append("reordered inputs")
        if shared.factors is not None:
            self.notes.append("pre-quant scale" + (" for each expert" if len(shared.factors) > 1 else ""))
        if shared:
            set_input_quant_key(layer, None)

    def backends(self) -> list[str]:
        """What multiplies the layer's matrices. One with exact scales can differ from its neighbour."""
        return sorted({form.backend for form in self.formats.values()})
