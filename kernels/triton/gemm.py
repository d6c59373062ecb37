"""The `Gemm` in Triton, for any card and any weight.

Weights are the MMA's register operand and tokens its other, so a tile can be as narrow as 16 tokens. One
accumulator runs over all of K, unless the scales are exact: then each group's sum is scaled as it ends.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
import triton
import triton.language as tl

from .. import quant_types
from ..gemm.problem import Gemm
from ..runtime.device import capability
from ..runtime.triton_launch import launch
from ..tuning.tiles import TritonTile
from ..utils import ceil_div
from ..weights import BLOCK_K, BLOCK_N
from .activation import activate, activation_options, up_factor
from .common import pdl_wait_and_launch_dependents, quantized_bytes
from .dequantize import dequantize
from .dequantize_fp4 import dequantize_fp4, magnitudes, stored_scale

_MODEL_DTYPES = {torch.bfloat16: tl.bfloat16, torch.float16: tl.float16, torch.float32: tl.float32}


@triton.jit
def _load_words(Words: tl.tensor, row: tl.tensor, EXACT: tl.constexpr) -> tl.tensor:
    """Scale words for rows of a block. They are read 32 bits at a time, the least that Triton prefetches."""
    pair, second = row // 16 * 8 + row % 8, row // 8 % 2
    if EXACT:
        return tl.load(Words + 2 * pair + second)
    else:  # choosing the half by a shift would make Triton send the dequantized weights through shared memory
        low, high = tl.load(Words + pair, second == 0, 0), tl.load(Words + pair, second == 1, 0)
        return (low << 16 | high) >> 16


@triton.jit
def _load_tokens(Tokens: tl.tensor, first: tl.tensor, k: int, RAGGED: tl.constexpr) -> tl.tensor:
    if RAGGED:
        return tl.load(Tokens + first, tl.arange(0, Tokens.shape[0])[:, None] < k - first, 0)
    else:
        return tl.load(Tokens + first)


@triton.jit
def _dot(weights: tl.tensor, x: tl.tensor, sums: tl.tensor, FP8: tl.constexpr) -> tl.tensor:
    """The operands are int8 bits."""
    if FP8:
        weights, x = weights.to(tl.float8e4nv, bitcast=True), x.to(tl.float8e4nv, bitcast=True)
    return tl.dot(weights, x, sums, out_dtype=sums.dtype)


@triton.jit
def _mainloop_fp4(
    Tokens: tl.tensor,
    Values: tl.tensor,
    Words: tl.tensor,
    block: tl.tensor,
    row: tl.tensor,
    blocks_n: int,
    k: int,
    GROUP: tl.constexpr,
    EXACT: tl.constexpr,
    RAGGED: tl.constexpr,
    FP8: tl.constexpr,
    ARCH: tl.constexpr,
) -> tl.tensor:
    """As `_mainloop`. An MMA spans two of NVFP4's groups, so for exact scales it runs once for each."""
    offset, block_words = tl.arange(0, 32), 64 // GROUP * 32
    Tokens = Tokens[None, :] + offset[:, None]
    Values += (block * 4096 + row * 64)[:, None] + offset[None, :]
    Words += block * block_words
    sums = tl.zeros((row.shape[0], Tokens.shape[1]), tl.float32 if FP8 else tl.int32)
    total = tl.zeros(sums.shape, tl.float32)
    for step in range(tl.cdiv(k, 128)):
        Codes = Values + tl.cast(step * blocks_n, tl.int64) * 4096
        for first in tl.static_range(0, 128, 32):
            Own = Words + step * blocks_n * block_words + first % 64 // GROUP * 32
            left = _load_words(Own, row, False) >> (first // 64 * 8) & 255
            right = left if GROUP == 32 else _load_words(Own + 32, row, False) >> (first // 64 * 8) & 255
            if EXACT:  # a unit of 1
                low, high = magnitudes(tl.full((1, 1), 0x38 if FP8 else 1, tl.int32), 32, FP8)
            else:
                scale = left[:, None] if GROUP == 32 else tl.where(offset < 16, left[:, None], right[:, None])
                low, high = magnitudes(scale, GROUP, FP8)
            weights = dequantize_fp4(tl.load(Codes + first % 64), low, high, first // 64, FP8, ARCH)
            x = _load_tokens(Tokens, step * 128 + first, k, RAGGED)
            if EXACT:
                for part in tl.static_range(32 // GROUP):
                    own = x if GROUP == 32 else tl.where(offset[:, None] // 16 == part, x, tl.zeros_like(x))
                    factor = stored_scale(right if part else left, GROUP)[:, None]
                    total += _dot(weights, own, sums, FP8).to(tl.float32) * factor
            else:
                sums = _dot(weights, x, sums, FP8)
    return total if EXACT else sums.to(tl.float32)


@triton.jit
def _mainloop(
    Tokens: tl.tensor,
    Values: tl.tensor,
    Words: tl.tensor,
    block: tl.tensor,
    row: tl.tensor,
    blocks_n: int,
    k: int,
    GROUP: tl.constexpr,
    EXACT: tl.constexpr,
    RAGGED: tl.constexpr,
    FP8: tl.constexpr,
    ARCH: tl.constexpr,
) -> tl.tensor:
    """Float32 sums [TILE_N, TILE_M]. `Tokens` points to each token; a channel is a `row` of a `block`."""
    mma_k: tl.constexpr = 32 if GROUP == 32 else 64  # one MMA never spans two groups
    group_words: tl.constexpr = 64 if EXACT else 32
    partial: tl.constexpr = tl.float32 if FP8 else tl.int32
    steps, offset = tl.cdiv(k, 128), tl.arange(0, mma_k)
    Tokens = Tokens[None, :] + offset[:, None]
    Values += (block * 4096 + row * 64)[:, None] + offset[None, :]
    Words += block * (128 // GROUP * group_words)
    sums = tl.zeros((row.shape[0], Tokens.shape[1]), partial)
    total = tl.zeros(sums.shape, tl.float32)
    for step in range(steps):
        Codes = Values + tl.cast(step * blocks_n, tl.int64) * 4096
        for first in tl.static_range(0, 128, mma_k):
            words = _load_words(
                Words + (step * blocks_n * (128 // GROUP) + first // GROUP) * group_words, row, EXACT
            )
            packed = tl.load(Codes + first % 64)
            weights = dequantize(packed, 256 | (words & 15) if EXACT else words, first // 64, FP8, ARCH)
            x = _load_tokens(Tokens, step * 128 + first, k, RAGGED)
            if EXACT and first % GROUP == 0:
                sums = tl.zeros(sums.shape, partial)
            sums = _dot(weights, x, sums, FP8)
            if EXACT and (first + mma_k) % GROUP == 0:
                total += sums.to(tl.float32) * (words & ~15).to(tl.float32, bitcast=True)[:, None]
    return total if EXACT else sums.to(tl.float32)


@triton.jit
def _gate_and_up(y: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Gate and up rows alternate in eights, so this moves nothing between threads."""
    gate, up = tl.split(tl.permute(tl.reshape(y, (y.shape[0] // 16, 2, 8, y.shape[1])), (0, 2, 3, 1)))
    return tl.reshape(gate, (y.shape[0] // 2, y.shape[1])), tl.reshape(up, (y.shape[0] // 2, y.shape[1]))


@triton.jit(do_not_specialize=["m", "tile_m", "group_m", "row_scale_stride"])
def _gemm(
    X: tl.tensor,
    Sources: tl.tensor,
    RowScales: tl.tensor,
    Values: tl.tensor,
    Words: tl.tensor,
    ChannelScales: tl.tensor,
    Bias: tl.tensor,
    OutScales: tl.tensor,
    Out: tl.tensor,
    Tiles: tl.tensor,
    m: int,
    tile_m: int,
    group_m: int,
    row_scale_stride: int,
    out_scale_stride: int,
    k: int,
    n: int,
    blocks_n: int,
    x_stride: int,
    out_stride: int,
    bias_stride: int,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    FP4: tl.constexpr,
    GROUP: tl.constexpr,
    EXACT: tl.constexpr,
    RAGGED: tl.constexpr,
    GATED: tl.constexpr,
    FUNCTION: tl.constexpr,
    ALPHA: tl.constexpr,
    BETA: tl.constexpr,
    LIMIT: tl.constexpr,
    CLAMPS_RESULT: tl.constexpr,
    GATE_CAP: tl.constexpr,
    UP_CAP: tl.constexpr,
    FP8: tl.constexpr,
    MODEL: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    pdl_wait_and_launch_dependents(ARCH)
    tiles = tl.cdiv(m, tile_m) if Tiles is None else tl.load(Tiles)
    tiles_n, index = tl.cdiv(blocks_n * 64, TILE_N), tl.program_id(0)
    if index >= tiles * tiles_n:
        return
    start = index // (group_m * tiles_n) * group_m
    within, height = index - start * tiles_n, tl.minimum(group_m, tiles - start)
    tile, tile_n = start + within % height, within // height
    if Tiles is None:
        expert, first, count = 0, tile * tile_m, tl.minimum(tile_m, m - tile * tile_m)
    else:
        entry = Tiles + 4 + 4 * tile
        expert, first, count = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)

    # Rows and blocks past the last repeat it, and their outputs are dropped.
    token, channel = tl.arange(0, TILE_M), tile_n * TILE_N + tl.arange(0, TILE_N)
    row = (first + tl.minimum(token, count - 1)).to(tl.int64)
    block, earlier = tl.minimum(channel // 64, blocks_n - 1), tl.cast(expert * blocks_n, tl.int64)
    source = row if Sources is None else tl.load(Sources + row).to(tl.int64)
    Tokens, first_block = X + source * x_stride, earlier * tl.cdiv(k, 128) + block
    if FP4:
        y = _mainloop_fp4(
            Tokens, Values, Words, first_block, channel % 64, blocks_n, k, GROUP, EXACT, RAGGED, FP8, ARCH
        )
    else:
        y = _mainloop(
            Tokens, Values, Words, first_block, channel % 64, blocks_n, k, GROUP, EXACT, RAGGED, FP8, ARCH
        )

    y *= tl.load(ChannelScales + (earlier + block) * 64 + channel % 64)[:, None]
    y *= tl.load(RowScales + source.to(tl.int32) * row_scale_stride)[None, :]
    if GATED:
        y, up = _gate_and_up(y)
        channel = tile_n * (TILE_N // 2) + tl.arange(0, TILE_N // 2)
    if Bias is not None:
        Bias += expert * bias_stride
        y += tl.load(Bias + channel, channel < n).to(tl.float32)[:, None]
        if GATED:
            up += tl.load(Bias + n + channel, channel < n).to(tl.float32)[:, None]
    if FUNCTION is not None:
        y = activate(y, FUNCTION, ALPHA, LIMIT, CLAMPS_RESULT, GATE_CAP)
    if GATED:
        y *= up_factor(up, BETA, LIMIT, UP_CAP)
    y = y.to(MODEL)
    if OutScales is not None:
        y = quantized_bytes(y.to(tl.float32), tl.load(OutScales + expert * out_scale_stride), FP8, ARCH)
    inside = (channel < n)[:, None] & (token < count)[None, :]
    tl.store(Out + row[None, :] * out_stride + channel[:, None], y, inside)


def load(gemm: Gemm, tiles: Sequence[TritonTile]) -> None:
    for tile in tiles:
        _launch(gemm, tile, 0)


def run(gemm: Gemm, tile: TritonTile) -> None:
    _launch(gemm, tile, gemm.max_tiles)


def _launch(gemm: Gemm, tile: TritonTile, tiles: int) -> None:
    weight, form, arch = gemm.weight, gemm.weight.format, capability(gemm.x.device)
    if 100 <= arch < 120 and form.group_size <= 32 and tile.m >= 128:
        tile = replace(tile, stages=1)  # with prefetching, Triton 3.8 compiles it to a trap
    launch(
        _gemm,
        (tiles * ceil_div(form.padded_n, tile.n),),
        X=gemm.x.view(torch.int8),
        Sources=gemm.sources,
        RowScales=gemm.row_scales,
        Values=weight.values.view(torch.int8),
        Words=weight.group_scales.view(torch.int32),
        ChannelScales=weight.channel_scales,
        Bias=gemm.bias,
        OutScales=gemm.out_scales,
        Out=gemm.out if gemm.out_scales is None else gemm.out.view(torch.int8),
        Tiles=gemm.tiles,
        m=gemm.out.shape[0],
        tile_m=gemm.tile_m,
        group_m=gemm.group_m,
        row_scale_stride=int(gemm.row_scales.numel() > 1),
        out_scale_stride=int(gemm.out_scales is not None and gemm.out_scales.numel() > 1),
        k=form.k,
        n=gemm.out.shape[1],
        blocks_n=form.padded_n // BLOCK_N,
        x_stride=gemm.x.stride(0),
        out_stride=gemm.out.stride(0),
        bias_stride=0 if gemm.bias is None else gemm.bias.stride(0),
        TILE_M=tile.m,
        TILE_N=tile.n,
        FP4=form.weight.element == quant_types.FP4,
        GROUP=form.group_size,
        EXACT=form.exact,
        RAGGED=form.k % BLOCK_K != 0,
        GATED=form.gated,
        FP8=form.activation.element == quant_types.FP8,
        MODEL=_MODEL_DTYPES[gemm.model_dtype],
        **activation_options(gemm.activation),
        num_warps=tile.warps,
        num_stages=tile.stages,
        # Triton waits after every asynchronous MMA, so only a second resident block hides the dequantizing.
        # With `mma.sync`, that limit would spill.
        maxnreg=128 if tile.warps == 8 and not form.exact and 90 <= arch < 120 else None,
    )
