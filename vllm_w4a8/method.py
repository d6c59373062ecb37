"""What the linear and the MoE method have in common."""

import torch
from torch import nn
from vllm.logger import init_logger

from .activations import QUANT_KEYS
from .checkpoints.scheme import Kind, Scheme, Site
from .kernels import ops
from .kernels.weights import Int4Weight, WeightFormat
from .options import NAME
from .staging import store_kernel_weight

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
        scheme = self.scheme
        byte = "INT8" if scheme.activation_dtype == torch.int8 else "FP8"
        grouping = f"groups of {scheme.group_size}" if scheme.group_size else "per channel"
        if any(form.exact for form in self.formats.values()):
            grouping += ", exact scales"
        scaling = "static" if scheme.static_input else "per token"
        weights = "INT4" if scheme.weight_bits == 4 else byte
        return f"{weights} ({grouping}) x {byte} ({scaling}) on {' and '.join(self.backends())}"

    def backends(self) -> list[str]:
        """What multiplies the layer's matrices. One with exact scales can differ from its neighbour."""
        return sorted({form.backend for form in self.formats.values()})
