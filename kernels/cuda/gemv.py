"""Builds and launches gemv.cu, which takes a linear layer with INT8 or 16-bit weights for a few tokens."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from ..runtime.device import multiprocessors
from ..runtime.nvrtc import Binary, Kernel, Target, compile_source
from ..utils import ceil_div, round_up

# The most tokens of each kernel, by a weight's bits. For eight, cuBLAS is as fast.
_HEIGHTS = {8: (1, 2, 4, 8), 16: (1, 2, 4)}
_WARPS = 8
_MAX_FRAGS = 32
_STAGES = range(2, 5)
_STAGE_BYTES = _WARPS * 16 * (128 + 16)


class Params(NamedTuple):
    x: Tensor
    row_scales: Tensor | None
    values: Tensor
    channel_scales: Tensor | None
    bias: Tensor | None
    out: Tensor
    tokens: int
    n: int
    scale_stride: bool
    frags: int
    longer_blocks: int


class Variant(NamedTuple):
    """What a kernel is compiled for, besides its height. It serves every N."""

    k: int
    bits: int  # of a weight
    dtype: torch.dtype  # the model's


def _room(target: Target, height: int, variant: Variant) -> tuple[int, int]:
    """The stages that fit, and the bytes of shared memory with them."""
    each_token = round_up(variant.k * variant.bits // 8, 128) + 16 + 64 * (_WARPS + _MAX_FRAGS)
    rest = round_up(height * each_token + 64 * _MAX_FRAGS + 64, 128)
    stages = min((target.shared_bytes - rest) // _STAGE_BYTES, _STAGES[-1])
    return stages, rest + stages * _STAGE_BYTES


@functools.cache
def heights(target: Target, variant: Variant) -> tuple[int, ...]:
    return tuple(height for height in _HEIGHTS[variant.bits] if _room(target, height, variant)[0] in _STAGES)


def build(target: Target, height: int, variant: Variant) -> Binary:
    """This needs no GPU."""
    stages, shared_bytes = _room(target, height, variant)
    sizes = {"TOKENS": height, "K": variant.k, "WARPS": _WARPS, "MAX_FRAGS": _MAX_FRAGS}
    types = {"BITS": variant.bits, "FP8": False, "BF16": variant.dtype == torch.bfloat16}
    macros = {**sizes, **types, "STAGES": stages, "SHARED_BYTES": shared_bytes}
    return compile_source("gemv.cu", target, Params, macros)


@functools.cache
def kernel(device: torch.device, height: int, variant: Variant) -> Kernel:
    target = Target.of(device)
    loaded = Kernel(build(target, height, variant), "gemv", _room(target, height, variant)[1])
    loaded.prefer_shared_memory()
    return loaded


def run(
    x: Tensor,
    scale: Tensor | None,
    values: Tensor,
    channel_scales: Tensor | None,
    bias: Tensor | None,
    out: Tensor,
) -> None:
    (tokens, k), frags, processors = x.shape, len(values) // 16, multiprocessors(x.device)
    variant = Variant(k, 8 * values.itemsize, out.dtype)
    height = next(height for height in heights(Target.of(x.device), variant) if height >= tokens)
    blocks = min(round_up(ceil_div(frags, _MAX_FRAGS), processors), frags)
    params = Params(
        x=x,
        row_scales=scale,
        values=values,
        channel_scales=channel_scales,
        bias=bias,
        out=out,
        tokens=tokens,
        n=len(values),
        scale_stride=scale is not None and scale.numel() > 1,
        frags=frags // blocks,
        longer_blocks=frags % blocks,
    )
    kernel(x.device, height, variant).launch(params, blocks=blocks, threads=32 * _WARPS)
