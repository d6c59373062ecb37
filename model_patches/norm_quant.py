"""The public helper: residual add, RMSNorm and the next layer's input quantization in one kernel."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn
from vllm.model_executor.layers.fused_moe import MoERunner, RoutedExperts
from vllm.model_executor.layers.fusion.quant_activation import get_input_quant_key
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.quantization.utils.quant_utils import QuantKey

from ..kernels import ops
from ..kernels.quant_types import BLOCK_FP8_INPUT
from ..layers.base import W4A8Method
from ..layers.producers import is_zero_centered
from ..layers.quant_activation import QUANT_KEYS, NormedActivation
from .router import hoisted_router, product_dtype

__all__ = ["rms_norm_input_quant"]


def _eight_bits(router: Any, keep_normed: bool, **norm: Any) -> tuple[Any, ...]:
    if router is not None:
        return ops.rms_norm_route(
            router=router.weight, router_bias=router.bias, logits_dtype=product_dtype(router), **norm
        )
    return *ops.rms_norm_quant(keep_normed=keep_normed, **norm), None


def _blocks(router: None, static_scale: None, pre_quant_scale: None, **norm: Any) -> tuple[Any, ...]:
    return *ops.rms_norm_quant_blocks(**norm), None


_BLOCKS = QUANT_KEYS[BLOCK_FP8_INPUT]
# The fused kernel for each key. Dynamo can compare keys but not hash them, so this is no dict.
_PRODUCERS: tuple[tuple[QuantKey, Callable[..., Any]], ...] = tuple(
    (key, _blocks if key == _BLOCKS else partial(_eight_bits, dtype=kind.element.dtype))
    for kind, key in QUANT_KEYS.items()
)


def rms_norm_input_quant(
    norm: Any, x: Tensor, residual: Tensor | None, consumer: nn.Module | None, keep_unquantized: bool = False
) -> tuple[Tensor | NormedActivation, Tensor]:
    """Apply `norm` to `x + residual`, and quantize the result as `consumer` would have.

    `norm` is vLLM's `RMSNorm`, `GemmaRMSNorm` or Qwen3.5's, and `consumer` a linear layer or a MoE layer's
    experts. Returns the consumer's input and the new residual, which is `x` itself if there was none.

    The input is a `QuantizedActivation` if the consumer asks for INT8 or FP8, per token or with a static
    per-tensor scale, or for FP8 in groups of 128. It includes the consumer's pre-quant scale. For experts, or
    with `keep_unquantized`, its `unquantized` field holds the plain values, which a router needs. Any other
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
    q, scale, normed, total, logits = _producer(key)(
        x=x,
        residual=residual,
        weight=norm.weight,
        eps=norm.variance_epsilon,
        zero_centered=not isinstance(norm, RMSNorm),
        router=hoisted_router(consumer),
        static_scale=static_scale,
        keep_normed=routed or keep_unquantized,
        reference=not x.is_cuda or getattr(layer.quant_method, "reference", False),
        pre_quant_scale=getattr(layer, "input_factors", None),
    )
    return NormedActivation(q, scale, x.dtype, x.shape, key, normed, logits), x if total is None else total


def has_kernel(norm: nn.Module | None) -> bool:
    """Whether our kernels compute what this norm does."""
    if isinstance(norm, RMSNorm):
        return norm.has_weight and norm.variance_size_override is None
    return is_zero_centered(norm)


def hoistable_key(norm: nn.Module | None, consumer: nn.Module | None) -> QuantKey | None:
    """The key that the consumer asks for, if a fused kernel can produce it in place of this norm."""
    if not has_kernel(norm):
        return None
    layer = _weights_of(consumer)
    method = getattr(layer, "quant_method", None)
    if method is None:
        return None
    key = get_input_quant_key(layer)
    if key is not None and key == _BLOCKS and layer.input_size % key.scale.group_shape.col:
        return None
    if isinstance(method, W4A8Method) and method.maps_inputs:  # its key is hidden from vLLM's producers
        key = None if method.gathers or getattr(layer, "requires_unquantized_input", False) else method.key
    return key if key is not None and _producer(key) is not None else None


def _producer(key: QuantKey) -> Any:
    for known, producer in _PRODUCERS:
        if known == key:
            return producer
    return None


def _weights_of(consumer: nn.Module | None) -> Any:
    return consumer.routed_experts if isinstance(consumer, MoERunner) else consumer
