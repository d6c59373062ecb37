"""The public helper: residual add, RMSNorm and the next layer's input quantization in one kernel."""

from typing import Any, cast

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.fused_moe import MoERunner, RoutedExperts
from vllm.model_executor.layers.fusion.quant_activation import get_input_quant_key
from vllm.model_executor.layers.layernorm import GemmaRMSNorm, RMSNorm
from vllm.model_executor.layers.quantization.utils.quant_utils import QuantKey

from ..activations import QUANT_KEYS, NormedActivation
from ..kernels import ops

__all__ = ["rms_norm_input_quant"]

_KEYS = tuple(QUANT_KEYS.values())


def rms_norm_input_quant(
    norm: Any, x: Tensor, residual: Tensor | None, consumer: nn.Module | None
) -> tuple[Tensor | NormedActivation, Tensor]:
    """Apply `norm` to `x + residual`, and quantize the result as `consumer` would have.

    `norm` is vLLM's `RMSNorm` or `GemmaRMSNorm`, and `consumer` a linear layer or a MoE layer's experts.
    Returns the consumer's input and the new residual, which is `x` itself if there was none.

    The input is a `QuantizedActivation` if the consumer asks for INT8 or FP8, per token or with a static
    per-tensor scale. For experts its `unquantized` field holds the values that the router needs. Any other
    consumer or norm gets the plain norm's tensor.
    """
    key = hoistable_key(norm, consumer)
    if key is None:
        # Through the class, because a hoisted norm's own `forward` leads back here.
        plain = type(norm).forward
        return (plain(norm, x), x) if residual is None else plain(norm, x, residual)
    layer = _weights_of(consumer)
    routed = isinstance(layer, RoutedExperts)
    static_scale = None
    if key.scale.static:
        static_scale = layer.w13_input_scale if routed else layer.input_scale
    q, scale, normed, total = ops.rms_norm_quant(
        x,
        residual,
        norm.weight,
        norm.variance_epsilon,
        isinstance(norm, GemmaRMSNorm),
        cast(torch.dtype, key.dtype),
        static_scale,
        keep_normed=routed,
        reference=not x.is_cuda or getattr(layer.quant_method, "reference", False),
    )
    return NormedActivation(q, scale, x.dtype, x.shape, key, normed), x if total is None else total


def hoistable_key(norm: nn.Module | None, consumer: nn.Module | None) -> QuantKey | None:
    """The key that the consumer asks for, if the fused kernel can produce it in place of this norm."""
    if isinstance(norm, RMSNorm):
        if not norm.has_weight or norm.variance_size_override is not None:
            return None
    elif not isinstance(norm, GemmaRMSNorm):
        return None
    layer = _weights_of(consumer)
    if getattr(layer, "quant_method", None) is None:
        return None
    key = get_input_quant_key(layer)
    return key if key is not None and key in _KEYS else None


def _weights_of(consumer: nn.Module | None) -> Any:
    return consumer.routed_experts if isinstance(consumer, MoERunner) else consumer
