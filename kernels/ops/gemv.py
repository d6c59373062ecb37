"""The op of a linear layer with INT8 or 16-bit weights, for a few tokens. Its caller has a GEMM for more."""

import functools

import torch
from torch import Tensor

from ..cuda import gemv as cuda_gemv
from ..runtime import launch_cache
from ..runtime.nvrtc import Target
from .checks import check_scale, check_vectors
from .norm_quant import quantize_within_op

_MOST_QUANTIZED = 2**14  # values. Every thread block quantizes them all, so more get a kernel of their own


def gemv_heights(target: Target, n: int, k: int, bits: int, dtype: torch.dtype) -> tuple[int, ...]:
    """The most tokens of each kernel that such a layer gets. This needs no GPU."""
    overflows = bits == 8 and k * 128 * 127 >= 2**31
    if n % 16 or k % 16 or overflows or dtype not in (torch.bfloat16, torch.float16):
        return ()
    return cuda_gemv.heights(target, cuda_gemv.Variant(k, bits, dtype))


@functools.cache
def gemv_tokens(device: torch.device, n: int, k: int, bits: int, dtype: torch.dtype) -> int:
    """The most tokens that `gemv` takes, which may be none. This loads its kernels for all of them."""
    for height in (heights := gemv_heights(Target.of(device), n, k, bits, dtype)):
        cuda_gemv.kernel(device, height, cuda_gemv.Variant(k, bits, dtype))
    return max(heights, default=0)


def gemv(
    x: Tensor,
    scale: Tensor | None,
    values: Tensor,
    channel_scales: Tensor | None,
    bias: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    """`reference.scaled_mm` for x [M, K]; without a `scale`, x has 16 bits and is quantized per token.

    Without `channel_scales` the weights have 16 bits too, and it is `reference.float_mm`.
    """
    bits = 16 if channel_scales is None else 8
    if bits == 8 and scale is None and x.numel() > _MOST_QUANTIZED:
        x, scale = quantize_within_op(x, torch.int8)
    if not x.is_contiguous() or x.data_ptr() % 16:
        x = x.clone(memory_format=torch.contiguous_format)
    (tokens, k), n = x.shape, values.shape[0]
    out = x.new_empty((tokens, n), dtype=dtype)

    def work() -> None:
        check_vectors(values, torch.int8 if bits == 8 else dtype, (n,), k, "weight")
        check_vectors(channel_scales, torch.float32, (n,), 1, "weight's scales")
        check_vectors(None if bias is None else bias[None], dtype, (1,), n, "bias")
        if scale is not None:
            check_scale(scale, tokens, "activation")
        fits = x.dtype == dtype if scale is None else x.dtype == values.dtype == torch.int8
        if not fits or values.data_ptr() % 16 or not 0 < tokens <= gemv_tokens(x.device, n, k, bits, dtype):
            raise ValueError(f"the GEMV cannot take {x.dtype} {(tokens, k)} to {dtype} {(tokens, n)}")
        cuda_gemv.run(x, scale, values, channel_scales, bias, out)

    launch_cache.run(work, ("gemv", dtype), (x, scale, values, channel_scales, bias), (out,))
    return out
