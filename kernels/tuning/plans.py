"""Chooses tiles from shapes alone, so that serving neither tunes nor waits for the GPU.

A tuning file decides where one covers the shape and the card. Elsewhere a small model of the cost does.
"""

import functools
import logging
import math
from dataclasses import dataclass, field, replace

import torch

from .. import backends
from ..quant_types import INT4, QuantType
from ..runtime.device import Card, card
from ..utils import ceil_div, round_up
from ..weights import BLOCK_K, LayerFormats, WeightFormat
from . import files
from .costs import visited_experts
from .tiles import Tile

logger = logging.getLogger("vllm.w4a8_moe")


@dataclass(frozen=True)
class Plan:
    tile_m: int  # the most rows that a tile gets
    tiles: tuple[Tile, ...]  # one for each GEMM
    layer: LayerFormats = field(default=(), compare=False)  # if it is one of that layer's plans for serving


def _allowed(tile: Tile, form: WeightFormat) -> Tile:
    return tile if form.allows_split_k else tile.without_split_k()


def candidates(form: WeightFormat) -> list[Tile]:
    return [tile for tile in backends.on_gpu(form).tiles if tile.fits(form) and _allowed(tile, form) == tile]


def even_tile_m(m: int, most: int) -> int:
    """The rows in each tile of a dense layer, when they are shared evenly among as few tiles as can be."""
    return round_up(ceil_div(m, ceil_div(m, most)), 16)


def estimate(m: int, layer: LayerFormats, card: Card) -> Plan:
    """The cost model's choice for `m` tokens of a dense layer, or (token, choice) slots of experts."""

    def time(tile: Tile, tiles: float, rows: float, form: WeightFormat) -> float:
        return backends.on_gpu(form).microseconds(tile, tiles, rows, form, card)

    if len(layer) == 1:
        plans = [Plan(even_tile_m(m, tile.m), (tile,)) for tile in candidates(layer[0])]
        return min(plans, key=lambda p: time(p.tiles[0], ceil_div(m, p.tile_m), p.tile_m, layer[0]))
    visited = visited_experts(m, 1, layer[0].experts)
    each = m / visited
    wanted = backends.on_gpu(layer[0]).wanted_tile_m(each)
    sizes = [sorted({tile.m for tile in candidates(form)}) for form in layer]
    most = min(next((size for size in options if size >= wanted), options[-1]) for options in sizes)
    tiles = visited * math.ceil(each / most)

    def best(form: WeightFormat) -> Tile:
        fitting = (tile for tile in candidates(form) if tile.m >= most)
        return min(fitting, key=lambda tile: (tile.m, time(tile, tiles, m / tiles, form)))

    return Plan(most, tuple(map(best, layer)))


@functools.cache
def _tuned(layer: LayerFormats, device: torch.device) -> list[files.Entry]:
    key = files.key(layer, device)
    entries, source = files.look_up(key, device)
    if not entries and all(form.weight.element == INT4 for form in layer):
        # Groups of any size share one loop, so the tiles for the largest suit the others, where they fit.
        coarse = tuple(replace(form, weight=QuantType.grouped(INT4, BLOCK_K)) for form in layer)
        found, file = files.look_up(files.key(coarse, device), device)
        if all(tile.fits(form) for entry in found for tile, form in zip(entry.tiles, layer, strict=True)):
            entries, source = found, file
    logger.info(
        "w4a8_moe: tiles for %s come from %s", key, source or "the defaults; `vllm-w4a8 tune` may do better"
    )
    return [replace(entry, tiles=tuple(map(_allowed, entry.tiles, layer))) for entry in entries]


def reachable_tiles(layer: LayerFormats, device: torch.device) -> list[list[Tile]]:
    """For each of the layer's GEMMs, every tile that `choose` may give it."""
    entries = _tuned(layer, device)
    return [
        list(dict.fromkeys(e.tiles[i] for e in entries)) or candidates(form) for i, form in enumerate(layer)
    ]


@functools.lru_cache(maxsize=2**14)
def choose(m: int, layer: LayerFormats, device: torch.device) -> Plan:
    entries = _tuned(layer, device)
    if not entries:
        return replace(estimate(m, layer, card(device)), layer=layer)
    # What suits some rows suits somewhat fewer, but can be far too small for a few more.
    tiles = next((entry for entry in entries if entry.m >= m), entries[-1]).tiles
    most = min(tile.m for tile in tiles)
    return Plan(even_tile_m(m, most) if len(layer) == 1 else most, tiles, layer)
