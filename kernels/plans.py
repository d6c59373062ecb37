"""Chooses tiles from shapes alone, so that serving neither tunes nor waits for the GPU.

A tuning file decides where one covers the shape and the card. Elsewhere a small model of the cost does.
"""

import functools
import logging
import math
from dataclasses import dataclass, field, replace

import torch

from . import replay, tuning_files
from .device import bytes_per_microsecond, multiprocessors
from .tiles import HOPPER_TILES, TRITON_TILES, HopperTile, Tile
from .weights import BLOCK_COLUMNS, WeightFormat, ceil_div, round_up

logger = logging.getLogger("vllm.w4a8_moe")

Layer = tuple[WeightFormat, ...]  # a dense weight, or the experts' gate/up and down weights


@dataclass(frozen=True)
class Plan:
    tile_rows: int
    tiles: tuple[Tile, ...]  # one for each product
    others: tuple[tuple[Tile, ...], ...] = field(default=(), compare=False)  # all that each may ever take


_splits_k = True


def forbid_split_k() -> None:
    """From now on, keep each FP8 sum in one thread block, so that its order is the same in any batch."""
    global _splits_k
    _splits_k = False
    for cached in _tuned, choose, prefers_direct:
        cached.cache_clear()
    replay.forget()


def _allowed(tile: Tile, form: WeightFormat) -> Tile:
    if _splits_k or form.dtype == torch.int8 or not isinstance(tile, HopperTile):
        return tile
    return replace(tile, split=1)


def candidates(form: WeightFormat) -> list[Tile]:
    tiles = HOPPER_TILES if form.backend == "hopper" else TRITON_TILES
    return [tile for tile in tiles if tile.fits(form) and _allowed(tile, form) == tile]


def even_rows(rows: int, most: int) -> int:
    """The rows in each tile of a dense layer, when they are shared evenly among as few tiles as can be."""
    return round_up(ceil_div(rows, ceil_div(rows, most)), 16)


def _microseconds(tile: Tile, tiles: float, rows: float, form: WeightFormat, processors: int) -> float:
    """Roughly, a product's time if memory kept up. The constants are an H100's; only their ratios matter."""
    split, resident = (tile.split, tile.resident) if isinstance(tile, HopperTile) else (1, 2)
    width = round_up(math.ceil(rows), 16) if isinstance(tile, HopperTile) else tile.tokens
    steps = form.padded_columns / BLOCK_COLUMNS / split
    turns = math.ceil(tiles * ceil_div(form.padded_rows, tile.channels) * split / processors)
    unpacking, multiplying = tile.channels / 600, tile.channels * width / 50_000
    fetching = (tile.channels * 64 + rows * 128) / 90_000
    busy = turns * (steps * max(unpacking, multiplying, fetching) + 0.25) + (split - 1) * (0.6 + steps * 0.05)
    if turns == 1 and resident > 1 and steps >= 24:  # two blocks may land on one multiprocessor
        busy *= 1.3
    return busy + ceil_div(turns, resident) * (steps * 0.07 + 0.2)


def _visited(tokens: int, top_k: int, experts: int) -> float:
    return experts * (1 - (1 - min(top_k / experts, 1)) ** tokens)


@functools.lru_cache(maxsize=2**14)
def prefers_direct(tokens: int, top_k: int, routed: int, layer: Layer, device: torch.device) -> bool:
    """Whether hopper/direct.cu is faster than tiles, for a router that has `routed` experts over all ranks.

    It saves launches, but gives every slot the same share of the chip. The constants are an H100's.
    """
    fp8 = layer[0].dtype != torch.int8
    if tokens > 16 or (fp8 and not _splits_k):
        return False
    processors = multiprocessors(device)
    visited = _visited(tokens, top_k, routed) * layer[0].experts / routed
    cells = sum(form.rows / 16 * (form.padded_columns / BLOCK_COLUMNS + 0.6) for form in layer)
    fetching = sum(form.packed_bytes / form.experts for form in layer) / bytes_per_microsecond(device) / 0.875
    tiled = visited * max(fetching, cells / 40 / processors) + (9.5 if fp8 else 7)
    return tokens * top_k * cells / (18.8 if fp8 else 29.4) / processors < tiled


def down_columns(slots: int, down: WeightFormat) -> int:
    """The output channels to multiply and sum at a time, so that their terms stay in L2 between the two.

    Each pass reads the whole intermediate again, which pays only if that stays in L2 as well.
    """
    if down.backend != "hopper" or slots * down.columns > 2**24:
        return down.rows
    return max(2**24 // slots // 512, 1) * 512


def estimate(rows: int, layer: Layer, processors: int) -> Plan:
    """The model's choice for `rows` tokens of a dense layer, or (token, choice) slots of experts."""
    if len(layer) == 1:
        plans = [Plan(even_rows(rows, tile.tokens), (tile,)) for tile in candidates(layer[0])]
        return min(
            plans,
            key=lambda p: _microseconds(
                p.tiles[0], ceil_div(rows, p.tile_rows), p.tile_rows, layer[0], processors
            ),
        )
    visited = _visited(rows, 1, layer[0].experts)
    each = rows / visited
    # A popular expert should fit one tile, or its weights are read twice. Hopper's tiles narrow for free.
    wanted = 3.2 * each if layer[0].backend == "hopper" else each + 1.5 * each**0.5
    sizes = [sorted({tile.tokens for tile in candidates(form)}) for form in layer]
    most = min(next((n for n in options if n >= wanted), options[-1]) for options in sizes)
    if most > 64:  # beyond this only the widest tile is as tall, and so as sparing with L2
        most = min(options[-1] for options in sizes)
    tiles = visited * math.ceil(each / most)
    return Plan(
        most,
        tuple(
            min(
                (tile for tile in candidates(form) if tile.tokens >= most),
                key=lambda tile: (tile.tokens, _microseconds(tile, tiles, rows / tiles, form, processors)),
            )
            for form in layer
        ),
    )


@functools.cache
def _tuned(
    layer: Layer, device: torch.device
) -> tuple[list[tuning_files.Entry], tuple[tuple[Tile, ...], ...]]:
    """The layer's tuned entries, if any, and every tile that each of its products may take."""
    key = tuning_files.key(layer, device)
    entries, source = tuning_files.look_up(key)
    logger.info(
        "w4a8_moe: tiles for %s come from %s", key, source or "the defaults; `vllm-w4a8 tune` may do better"
    )
    if not entries:
        return entries, tuple(tuple(candidates(form)) for form in layer)
    entries = [replace(entry, tiles=tuple(map(_allowed, entry.tiles, layer))) for entry in entries]
    return entries, tuple(
        tuple(dict.fromkeys(entry.tiles[i] for entry in entries)) for i in range(len(layer))
    )


@functools.lru_cache(maxsize=2**14)
def choose(rows: int, layer: Layer, device: torch.device) -> Plan:
    entries, others = _tuned(layer, device)
    if not entries:
        return replace(estimate(rows, layer, multiprocessors(device)), others=others)
    # What suits some rows suits somewhat fewer, but can be far too small for a few more.
    tiles = next((entry for entry in entries if entry.rows >= rows), entries[-1]).tiles
    most = min(tile.tokens for tile in tiles)
    return Plan(even_rows(rows, most) if len(layer) == 1 else most, tiles, others)
