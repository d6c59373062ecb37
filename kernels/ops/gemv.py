"""The op of a linear layer with INT8 weights, for a few tokens. Its caller has a GEMM for more."""

import functools

import torch
from torch import Tensor

from ..cuda import byte_gemv as cuda_gemv
from ..runtime import launch_cache
from .checks import check_scale, check_vectors
from .norm_quant import quantize

_MOST_QUANTIZED = 2**15  # values. Every thread block quantizes them all, so more get a kernel of their own


@functools.cache
def gemv_tokens(device: torch.device, n: int, k: int, dtype: torch.dtype) -> int:
    """The most tokens that `byte_gemv` takes, which may be none. This loads its kernels for all of them."""
    if n % 16 or k % 16 or k * 128 * 127 >= 2**31 or dtype not in (torch.bfloat16, torch.float16):
        return 0
    for height in (heights := cuda_gemv.heights(device, k)):
        cuda_gemv.kernel(device, height, k, dtype)
    return max(heights, default=0)


def byte_gemv(
    x: Tensor,
    scale: Tensor | None,
    values: Tensor,
    channel_scales: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    """`reference.scaled_mm` for x [M, K]. Without a `scale`, x has 16 bits and is quantized per token."""
    if scale is None and x.numel() > _MOST_QUANTIZED:
        x, scale = quantize(x, torch.int8)
    if not x.is_contiguous() or x.data_ptr() % 16:
        x = x.clone(memory_format=torch.contiguous_format)
    (tokens, k), n = x.shape, len(values)
    out = x.new_empty((tokens, n), dtype=dtype)

    def work() -> None:
        check_vectors(values, torch.int8, (n,), k, "weight")
        check_vectors(channel_scales, torch.float32, (n,), 1, "weight's scales")
        check_vectors(None if bias is None else bias[None], dtype, (1,), n, "bias")
        if scale is not None:
            check_scale(scale, tokens, "activation")
        fits = x.dtype == (dtype if scale is None else torch.int8)
        if not fits or not 0 < tokens <= gemv_tokens(x.device, n, k, dtype):
            raise ValueError(f"the GEMV cannot take {x.dtype} {(tokens, k)} to {dtype} {(tokens, n)}")
        cuda_gemv.run(x, scale, values, channel_scales, bias, out)

    launch_cache.run(work, ("gemv", dtype), (x, scale, values, channel_scales, bias), (out,))
    return out
