"""Tiles and heuristics of the Triton back end."""

from . import sm90
from .tiles import TritonTile

TILES = (
    TritonTile(m=16, n=64, warps=4, stages=5),
    TritonTile(m=32, n=64, warps=4, stages=4),
    TritonTile(m=64, n=128, warps=4, stages=3),
    TritonTile(m=128, n=128, warps=8, stages=3),
)

COSTS = sm90.COSTS  # no other card has been measured


def wanted_tile_m(mean_rows: float) -> float:
    """A tile multiplies its empty rows too, so it leaves room for little more than chance."""
    return mean_rows + 1.5 * mean_rows**0.5
