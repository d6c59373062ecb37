"""The option `head_bits`, which acts once the model has loaded."""

from torch import nn

from ..compat.meta import Blueprint
from ..errors import NAME
from ..kernels.quant_types import INT8
from ..layers.head import ByteHead, float_heads
from ..layers.target import Target
from ..options import Options


def round_heads(model: nn.Module, blueprint: Blueprint, options: Options, target: Target) -> None:
    """A draft keeps its own, unless it is lent its target's."""
    if options.head_bits != 8 or blueprint.is_draft:
        return
    heads, config = float_heads(model), blueprint.model_config
    if not heads and blueprint.vllm_config.parallel_config.pipeline_parallel_size == 1:
        raise ValueError(f"{NAME}: option 'head_bits' would do nothing: this model has no head in floats")
    if heads and config.head_dtype != config.dtype:
        raise ValueError(f"{NAME}: option 'head_bits' cannot be given with head_dtype {config.head_dtype}")
    for head in heads:
        head.quant_method = method = ByteHead(model, head, target.byte_backend(INT8, options.kernels))
        if not head.weight.is_meta:
            method.refresh()
