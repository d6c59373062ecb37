"""Our GEMV for a few tokens of an unquantized linear. The layer keeps vLLM's method and its weight."""

from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod

from ..compat.internals import float_gemm_of, has_default_float_gemm, replace_float_gemm
from ..kernels import ops
from ..kernels.ops.library import register
from ..kernels.runtime.nvrtc import Target


def _is_dense(weight: Tensor, bias: Tensor | None) -> bool:
    return weight.is_contiguous() and weight.data_ptr() % 16 == 0 and (bias is None or bias.is_contiguous())


def _gemv_or_cublas(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    n, k = weight.shape
    most = ops.gemv_tokens(x.device, n, k, 16, weight.dtype)
    if 0 < x.numel() <= most * k and x.dtype == weight.dtype and _is_dense(weight, bias):
        return ops.gemv(x.reshape(-1, k), None, weight, None, bias, x.dtype).view(*x.shape[:-1], n)
    return torch.nn.functional.linear(x, weight, bias)


# Opaque, so that a compiled model chooses by each step's size.
_linear = register(
    "gemv_or_cublas", _gemv_or_cublas, lambda x, weight, bias: x.new_empty((*x.shape[:-1], len(weight)))
)


def _gemm(layer: nn.Module, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return _linear(x, weight, bias)


def offer_gemv(layer: Any, capability: int) -> None:
    """Unless vLLM has been told of another GEMM for this linear, or the GEMV cannot take its weight."""
    if type(layer.quant_method) is not UnquantizedLinearMethod or not has_default_float_gemm(layer):
        return
    weight, target = layer.weight, Target.for_card(capability)
    if weight.ndim == 2 and ops.gemv_heights(target, weight.shape[0], weight.shape[1], 16, weight.dtype):
        replace_float_gemm(layer, _gemm)


def linears_on_gemv(model: nn.Module) -> list[str]:
    linears = ((name, layer) for name, layer in model.named_modules() if isinstance(layer, LinearBase))
    return [name for name, layer in linears if float_gemm_of(layer) is _gemm]
