"""The `Product` in Triton, for any card and any weight.

Weights are the MMA's register operand and tokens its other, so a tile can be as narrow as 16 tokens. One
accumulator runs over all of K, unless the scales are exact: then each group's sum is scaled as it ends.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
import triton
import triton.language as tl

from ..device import triton_options
from ..product import Product
from ..tiles import TritonTile
from ..weights import BLOCK_COLUMNS, BLOCK_ROWS, ceil_div
from .common import await_predecessor, quantized_bytes
from .launch import launch
from .unpack import unpack

_MODEL_DTYPES = {torch.bfloat16: tl.bfloat16, torch.float16: tl.float16, torch.float32: tl.float32}


@triton.jit
def _load_words(Words: tl.tensor, row: tl.tensor, EXACT: tl.constexpr) -> tl.tensor:
    """Scale words for rows of a block. They are read 32 bits at a time, the least that Triton prefetches."""
    pair, second = row // 16 * 8 + row % 8, row // 8 % 2
    if EXACT:
        return tl.load(Words + 2 * pair + second)
    else:  # choosing the half by a shift would make Triton send the unpacked weights through shared memory
        low, high = tl.load(Words + pair, second == 0, 0), tl.load(Words + pair, second == 1, 0)
        return (low << 16 | high) >> 16


@triton.jit
def _inner_loop(
    Tokens: tl.tensor,
    Values: tl.tensor,
    Words: tl.tensor,
    block: tl.tensor,
    row: tl.tensor,
    blocks: int,
    columns: int,
    GROUP: tl.constexpr,
    EXACT: tl.constexpr,
    RAGGED: tl.constexpr,
    FP8: tl.constexpr,
    ARCH: tl.constexpr,
) -> tl.tensor:
    """Float32 sums [channels, tokens]. `Tokens` points to each token; a channel is a `row` of a `block`."""
    width: tl.constexpr = 32 if GROUP == 32 else 64  # of one MMA, which never spans two groups
    group_words: tl.constexpr = 64 if EXACT else 32
    partial: tl.constexpr = tl.float32 if FP8 else tl.int32
    steps, k = tl.cdiv(columns, 128), tl.arange(0, width)
    Tokens = Tokens[None, :] + k[:, None]
    Values += (block * 4096 + row * 64)[:, None] + k[None, :]
    Words += block * (128 // GROUP * group_words)
    sums = tl.zeros((row.shape[0], Tokens.shape[1]), partial)
    total = tl.zeros(sums.shape, tl.float32)
    for step in range(steps):
        Codes = Values + tl.cast(step * blocks, tl.int64) * 4096
        for first in tl.static_range(0, 128, width):
            words = _load_words(
                Words + (step * blocks * (128 // GROUP) + first // GROUP) * group_words, row, EXACT
            )
            packed = tl.load(Codes + first % 64)
            weights = unpack(packed, 256 | (words & 15) if EXACT else words, first // 64, FP8, ARCH)
            if RAGGED:
                x = tl.load(Tokens + (step * 128 + first), k[:, None] < columns - step * 128 - first, 0)
            else:
                x = tl.load(Tokens + (step * 128 + first))
            if FP8:
                weights, x = weights.to(tl.float8e4nv, bitcast=True), x.to(tl.float8e4nv, bitcast=True)
            if EXACT and first % GROUP == 0:
                sums = tl.zeros(sums.shape, partial)
            sums = tl.dot(weights, x, sums, out_dtype=partial)
            if EXACT and (first + width) % GROUP == 0:
                total += sums.to(tl.float32) * (words & ~15).to(tl.float32, bitcast=True)[:, None]
    return total if EXACT else sums.to(tl.float32)


@triton.jit
def _gated_silu(y: tl.tensor) -> tl.tensor:
    """Gate and up rows alternate in eights, so this moves nothing between threads."""
    gate, up = tl.split(tl.permute(tl.reshape(y, (y.shape[0] // 16, 2, 8, y.shape[1])), (0, 2, 3, 1)))
    return tl.reshape(gate * tl.sigmoid(gate) * up, (y.shape[0] // 2, y.shape[1]))


@triton.jit(do_not_specialize=["rows", "tile_rows", "band", "row_scale_stride"])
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
    rows: int,
    tile_rows: int,
    band: int,
    row_scale_stride: int,
    out_scale_stride: int,
    columns: int,
    outputs: int,
    blocks: int,
    x_stride: int,
    out_stride: int,
    TOKENS: tl.constexpr,
    CHANNELS: tl.constexpr,
    GROUP: tl.constexpr,
    EXACT: tl.constexpr,
    RAGGED: tl.constexpr,
    GATED: tl.constexpr,
    FP8: tl.constexpr,
    MODEL: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    await_predecessor(ARCH)
    tiles = tl.cdiv(rows, tile_rows) if Tiles is None else tl.load(Tiles)
    across, index = tl.cdiv(blocks * 64, CHANNELS), tl.program_id(0)
    if index >= tiles * across:
        return
    start = index // (band * across) * band
    within, height = index - start * across, tl.minimum(band, tiles - start)
    tile, column = start + within % height, within // height
    if Tiles is None:
        expert, first, count = 0, tile * tile_rows, tl.minimum(tile_rows, rows - tile * tile_rows)
    else:
        entry = Tiles + 4 + 4 * tile
        expert, first, count = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)

    # Rows and blocks past the last repeat it, and their outputs are dropped.
    token, channel = tl.arange(0, TOKENS), column * CHANNELS + tl.arange(0, CHANNELS)
    row = (first + tl.minimum(token, count - 1)).to(tl.int64)
    block, earlier = tl.minimum(channel // 64, blocks - 1), tl.cast(expert * blocks, tl.int64)
    source = row if Sources is None else tl.load(Sources + row).to(tl.int64)
    Tokens, first_block = X + source * x_stride, earlier * tl.cdiv(columns, 128) + block
    y = _inner_loop(
        Tokens, Values, Words, first_block, channel % 64, blocks, columns, GROUP, EXACT, RAGGED, FP8, ARCH
    )

    y *= tl.load(ChannelScales + (earlier + block) * 64 + channel % 64)[:, None]
    y *= tl.load(RowScales + source.to(tl.int32) * row_scale_stride)[None, :]
    if Bias is not None:
        y += tl.load(Bias + channel, channel < outputs).to(tl.float32)[:, None]
    if GATED:
        y, channel = _gated_silu(y), column * (CHANNELS // 2) + tl.arange(0, CHANNELS // 2)
    y = y.to(MODEL)
    if OutScales is not None:
        y = quantized_bytes(y.to(tl.float32), tl.load(OutScales + expert * out_scale_stride), FP8, ARCH)
    inside = (channel < outputs)[:, None] & (token < count)[None, :]
    tl.store(Out + row[None, :] * out_stride + channel[:, None], y, inside)


def load(p: Product, tiles: Sequence[TritonTile]) -> None:
    for tile in tiles:
        _launch(p, tile, 0)


def run(p: Product, tile: TritonTile) -> None:
    _launch(p, tile, p.most_tiles)


def _launch(p: Product, tile: TritonTile, tiles: int) -> None:
    weight, form = p.weight, p.weight.format
    if 100 <= triton_options(p.x.device)["ARCH"] < 120 and form.group_size == 32 and tile.tokens >= 128:
        tile = replace(tile, stages=1)  # with prefetching, Triton 3.8 compiles it to a trap
    launch(
        _gemm,
        (tiles * ceil_div(form.padded_rows, tile.channels),),
        *(p.x.view(torch.int8), p.sources, p.row_scales, weight.values.view(torch.int8)),
        *(weight.group_scales.view(torch.int32), weight.channel_scales, p.bias, p.out_scales),
        *(
            p.out if p.out_scales is None else p.out.view(torch.int8),
            p.tiles,
            len(p.out),
            p.tile_rows,
            p.band,
        ),
        *(int(p.row_scales.numel() > 1), int(p.out_scales is not None and p.out_scales.numel() > 1)),
        *(form.columns, p.out.shape[1], form.padded_rows // BLOCK_ROWS, p.x.stride(0), p.out.stride(0)),
        *(tile.tokens, tile.channels, form.group_size, form.exact, form.columns % BLOCK_COLUMNS != 0),
        *(form.gated, form.dtype != torch.int8, _MODEL_DTYPES[p.model_dtype]),
        num_warps=tile.warps,
        num_stages=tile.stages,
        # Triton waits after every MMA, so only a second resident block hides the unpacking.
        maxnreg=128 if tile.warps == 8 and not form.exact else None,
    )
