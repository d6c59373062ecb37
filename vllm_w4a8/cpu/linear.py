"""Unquantized matrix products, at a usable speed on CPUs without 16-bit arithmetic."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

_FEW_ROWS = 3  # up to here, PyTorch's own 16-bit product is the quicker
_CHUNK = 2**20  # weights widened at once


@functools.cache
def _is_slow(dtype: torch.dtype) -> bool:
    """Whether PyTorch multiplies this type one dot product at a time, for want of instructions."""
    if dtype == torch.bfloat16:
        return not torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return dtype == torch.float16 and not torch.ops.mkldnn._is_mkldnn_fp16_supported()


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`. Like PyTorch's own, a 16-bit product is summed in float32 and rounded once."""
    if torch.compiler.is_compiling() or x.numel() <= _FEW_ROWS * x.shape[-1] or not _is_slow(x.dtype):
        return F.linear(x, weight, bias)
    wide, out = x.float(), x.new_empty(*x.shape[:-1], len(weight))
    step = max(1, _CHUNK // weight.shape[1])
    for start in range(0, len(weight), step):
        part = slice(start, start + step)
        out[..., part] = F.linear(wide, weight[part].float(), None if bias is None else bias[part].float())
    return out
