"""Builds and launches byte_gemv.cu, which takes a linear layer with INT8 weights for a few tokens."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from ..runtime.device import multiprocessors
from ..runtime.nvrtc import Binary, Kernel, Target, compile_source
from ..utils import ceil_div, round_up
from ..weights import BLOCK_K

_HEIGHTS = (1, 2, 4, 8)  # the most tokens of each kernel; the MMA has eight columns
_WARPS = 16
_MAX_FRAGS = 32
_STAGE_BYTES = _WARPS * 16 * BLOCK_K


class Params(NamedTuple):
    x: Tensor
    row_scales: Tensor | None
    values: Tensor
    channel_scales: Tensor
    bias: Tensor | None
    out: Tensor
    tokens: int
    frags: int
    scale_stride: bool


def _room(target: Target, height: int, k: int) -> tuple[int, int]:
    """The stages that fit, and the bytes of shared memory with them."""
    rest = height * round_up(k, BLOCK_K) + 64 * _MAX_FRAGS * (height + 1) + 128
    stages = min((target.shared_bytes - rest) // _STAGE_BYTES, 3)
    return stages, rest + stages * _STAGE_BYTES


@functools.cache
def heights(device: torch.device, k: int) -> tuple[int, ...]:
    return tuple(height for height in _HEIGHTS if _room(Target.of(device), height, k)[0] > 0)


def build(target: Target, height: int, k: int, dtype: torch.dtype) -> Binary:
    """This needs no GPU."""
    stages, shared_bytes = _room(target, height, k)
    sizes = {"TOKENS": height, "K": k, "WARPS": _WARPS, "MAX_FRAGS": _MAX_FRAGS}
    macros = {
        **sizes,
        "STAGES": stages,
        "SHARED_BYTES": shared_bytes,
        "FP8": False,
        "BF16": dtype == torch.bfloat16,
    }
    return compile_source("byte_gemv.cu", target, Params, macros)


@functools.cache
def kernel(device: torch.device, height: int, k: int, dtype: torch.dtype) -> Kernel:
    target = Target.of(device)
    loaded = Kernel(build(target, height, k, dtype), "byte_gemv", _room(target, height, k)[1])
    loaded.prefer_shared_memory()
    return loaded


def run(
    x: Tensor, scale: Tensor | None, values: Tensor, channel_scales: Tensor, bias: Tensor | None, out: Tensor
) -> None:
    (tokens, k), frags, processors = x.shape, len(values) // 16, multiprocessors(x.device)
    height = next(height for height in heights(x.device, k) if height >= tokens)
    params = Params(
        x=x,
        row_scales=scale,
        values=values,
        channel_scales=channel_scales,
        bias=bias,
        out=out,
        tokens=tokens,
        frags=frags,
        scale_stride=scale is not None and scale.numel() > 1,
    )
    blocks = min(round_up(ceil_div(frags, _MAX_FRAGS), processors), frags)
    kernel(x.device, height, k, out.dtype).launch(params, blocks=blocks, threads=32 * _WARPS)
