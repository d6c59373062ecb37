"""The GEMMs for 8-bit weights: vLLM's, ours for a few tokens, and the reference. Also for 16-bit inputs."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..compat.internals import cutlass_scaled_mm, cutlass_scaled_mm_into
from ..kernels import ops, reference
from ..kernels.ops.library import register

# A wide input is the sum of this many 8-bit terms. Three leave an ordinary channel as precise as bfloat16
# does, beside one that is 100,000 times its size.
TERMS = 3


def as_terms(x: Tensor, dtype: torch.dtype, reference: bool) -> tuple[Tensor, Tensor]:
    """Each quantizes what those before it missed. As rows of one GEMM, they read the weight once."""
    values, scales = [], []
    for _ in range(TERMS):
        q, scale = ops.quantize(x, dtype, reference=reference)
        values.append(q)
        scales.append(scale)
        x = (x.float() - q.float() * scale).to(x.dtype)
    return torch.stack(values), torch.stack(scales)


def _cutlass_scaled_mm(
    q: Tensor, scale: Tensor, values: Tensor, channel_scales: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    return cutlass_scaled_mm(q, values.t(), scale.view(-1, 1), channel_scales, dtype, bias)


def _triton_scaled_mm(
    q: Tensor, scale: Tensor, values: Tensor, channel_scales: Tensor, bias: Tensor | None, dtype: Any
) -> Tensor:
    from vllm.model_executor.layers.quantization.compressed_tensors.triton_scaled_mm import triton_scaled_mm

    y = triton_scaled_mm(q.view(-1, q.shape[-1]), values.t(), scale.view(-1, 1), channel_scales, dtype, bias)
    return y.view(*q.shape[:-1], values.shape[0])


def _gemv_or_cutlass(
    x: Tensor,
    scale: Tensor | None,
    values: Tensor,
    channel_scales: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    """Both round alike, so a token's bits do not depend on its batch."""
    n, k = values.shape
    if 0 < x.numel() <= k * ops.gemv_tokens(x.device, n, k, 8, dtype):
        return ops.gemv(x.reshape(-1, k), scale, values, channel_scales, bias, dtype).view(*x.shape[:-1], n)
    x, scale = ops.quantize_within_op(x, torch.int8) if scale is None else (x.contiguous(), scale)
    if x.ndim != 2 or n % 16 or k % 16:
        return _cutlass_scaled_mm(x, scale, values, channel_scales, bias, dtype)
    out = x.new_empty((x.shape[0], n), dtype=dtype)  # the host is spared the views of vLLM's wrapper
    cutlass_scaled_mm_into(out, x, values.t(), scale, channel_scales, bias)
    return out


def _output(
    x: Tensor, scale: Any, values: Tensor, channel_scales: Any, bias: Any, dtype: torch.dtype
) -> Tensor:
    return x.new_empty((*x.shape[:-1], len(values)), dtype=dtype)


GEMV = "gemv and cutlass"  # it also takes a 16-bit input with no scale, which it quantizes per token
# Ours are opaque, so that a compiled model keeps the reference's arithmetic, and chooses by each step's size.
SCALED_MM: dict[str, Callable[..., Tensor]] = {
    GEMV: register("gemv_or_cutlass", _gemv_or_cutlass, _output),
    "cutlass": _cutlass_scaled_mm,
    "triton": _triton_scaled_mm,
    "reference": register("reference_scaled_mm", reference.scaled_mm, _output),
}
