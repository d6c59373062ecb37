"""Sorts (token, choice) slots by expert in one launch. `SortedTokens` describes what it writes.

Every program counts all the slots and places its own, so none waits for another.
"""

import triton
import triton.language as tl
from torch import Tensor

from ..moe.routing import SortedTokens, TopK
from ..runtime.triton_launch import launch
from ..utils import ceil_div, round_up
from .common import pdl_wait_and_launch_dependents

_CHUNK = 64  # slots that are ranked by comparing every pair
_MAX_PROGRAMS = 128


@triton.jit
def _experts(
    Ids: tl.tensor, Map: tl.tensor, slot: tl.tensor, end: int, map_size: int, experts: int
) -> tl.tensor:
    """Each slot's local expert, or -1."""
    ids = tl.load(Ids + slot, slot < end, -1)
    if Map is not None:
        ids = tl.load(Map + ids, (ids >= 0) & (ids < map_size), -1)
    return tl.where((ids >= 0) & (ids < experts), ids, -1).to(tl.int32)


@triton.jit
def _count(
    Ids: tl.tensor, Map: tl.tensor, start: int, end: int, map_size: int, experts: int, BINS: tl.constexpr
) -> tl.tensor:
    counts = tl.zeros((BINS,), tl.int32)
    middle = start + (end - start) // 4096 * 4096
    for first in range(start, middle, 4096):
        expert = _experts(Ids, Map, first + tl.arange(0, 4096), end, map_size, experts)
        counts += tl.histogram(tl.maximum(expert, 0), BINS, expert >= 0)
    for first in range(middle, end, 512):  # the same, but quicker for few slots
        rest = _experts(Ids, Map, first + tl.arange(0, 512), end, map_size, experts)
        counts += tl.histogram(tl.maximum(rest, 0), BINS, rest >= 0)
    return counts


@triton.jit
def _write_tiles(Tiles: tl.tensor, rows: tl.tensor, first_row: tl.tensor, tile_m: int) -> None:
    tiles, units = (rows + tile_m - 1) // tile_m, (rows + 15) // 16
    each, wider = units // tl.maximum(tiles, 1), units % tl.maximum(tiles, 1)
    entries = Tiles + 4 * (1 + tl.cumsum(tiles, 0) - tiles)
    for i in range(tl.program_id(0), tl.max(tiles), tl.num_programs(0)):
        start = 16 * (i * each + tl.minimum(i, wider))
        tl.store(entries + 4 * i, tl.arange(0, rows.shape[0]), i < tiles)
        tl.store(entries + 4 * i + 1, first_row + start, i < tiles)
        tl.store(entries + 4 * i + 2, tl.minimum(16 * (each + (i < wider)), rows - start), i < tiles)
    tl.store(Tiles, tl.sum(tiles), tl.program_id(0) == 0)
    tl.store(Tiles + 1, tl.sum(rows), tl.program_id(0) == 0)
    tl.store(Tiles + 2 + tl.arange(0, 2), 0, tl.program_id(0) == 0)


@triton.jit(do_not_specialize=["slots", "share", "tile_m"])
def _sort(
    Ids: tl.tensor,
    Weights: tl.tensor,
    Map: tl.tensor,
    DownScales: tl.tensor,
    Tiles: tl.tensor,
    Positions: tl.tensor,
    Sources: tl.tensor,
    RowWeights: tl.tensor,
    slots: int,
    share: int,
    tile_m: int,
    down_scale_stride: int,
    top_k: int,
    map_size: int,
    experts: int,
    BINS: tl.constexpr,
    CHUNK: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    pdl_wait_and_launch_dependents(ARCH)
    start = tl.program_id(0) * share
    earlier = _count(Ids, Map, 0, start, map_size, experts, BINS)
    rows = earlier + _count(Ids, Map, start, slots, map_size, experts, BINS)
    first_row = tl.cumsum(rows, 0) - rows
    _write_tiles(Tiles, rows, first_row, tile_m)
    free = first_row + earlier
    for first in range(start, tl.minimum(start + share, slots), CHUNK):
        slot = first + tl.arange(0, CHUNK)
        expert = _experts(Ids, Map, slot, slots, map_size, experts)
        used, known = expert >= 0, tl.maximum(expert, 0)
        rank = tl.sum(
            ((expert[:, None] == expert[None, :]) & (slot[:, None] > slot[None, :])).to(tl.int32), 1
        )
        position, token = tl.gather(free, known, 0) + rank, slot // top_k
        free += tl.histogram(known, BINS, used)
        weight = tl.load(Weights + slot, used)
        if DownScales is not None:
            weight *= tl.load(DownScales + known * down_scale_stride)
        tl.store(Positions + slot, tl.where(used, position, -1), slot < slots)
        tl.store(Sources + position, token, used)
        tl.store(RowWeights + position, weight, used)


def run(
    routing: TopK,
    sorted_tokens: SortedTokens,
    expert_map: Tensor | None,
    down_input_scale: Tensor | None,
) -> None:
    slots = routing.ids.numel()
    share = round_up(ceil_div(slots, _MAX_PROGRAMS), _CHUNK)
    launch(
        _sort,
        (ceil_div(slots, share),),
        Ids=routing.ids,
        Weights=routing.weights,
        Map=expert_map,
        DownScales=down_input_scale,
        Tiles=sorted_tokens.tiles,
        Positions=sorted_tokens.positions,
        Sources=sorted_tokens.sources,
        RowWeights=sorted_tokens.row_weights,
        slots=slots,
        share=share,
        tile_m=sorted_tokens.tile_m,
        down_scale_stride=int(down_input_scale is not None and down_input_scale.numel() > 1),
        top_k=routing.shape[1],
        map_size=0 if expert_map is None else len(expert_map),
        experts=sorted_tokens.experts,
        BINS=max(triton.next_power_of_2(sorted_tokens.experts), 32),
        CHUNK=_CHUNK,
        num_warps=8,
        num_stages=1,
    )
