"""Chooses tiles from shapes alone, so that serving neither tunes nor waits for the GPU."""

from dataclasses import dataclass

import torch

from .tiles import HOPPER_TILES, TRITON_TILES, Tile
from .weights import WeightFormat


@dataclass(frozen=True)
class Plan:
    tile_rows: int
    tiles: tuple[Tile, ...]  # one for each product


def _fitting(rows: float, form: WeightFormat) -> Tile:
    tiles = HOPPER_TILES if form.backend == "hopper" else TRITON_TILES
    return next((tile for tile in tiles if tile.tokens >= rows), tiles[-1])


def for_linear(rows: int, form: WeightFormat, device: torch.device) -> Plan:
    tile = _fitting(rows, form)
    return Plan(tile.tokens, (tile,))


def for_experts(slots: int, gate_up: WeightFormat, down: WeightFormat, device: torch.device) -> Plan:
    rows = slots / down.experts
    tiles = tuple(_fitting(rows + 2 * rows**0.5, form) for form in (gate_up, down))
    return Plan(min(tile.tokens for tile in tiles), tiles)
