"""Tiles and heuristics of the Ampere back end.

Its costs are clocks of one multiprocessor, at the card's own rates. Which of them add up and which overlap is
as an H100 runs this code.
"""

import functools
import math

from ..runtime.device import Card, shared_bytes
from ..utils import ceil_div
from ..weights import BLOCK_K, LayerFormats, WeightFormat
from . import costs
from .tiles import AmpereTile

TILES = (
    AmpereTile(m=16, warps=4, frags_n=1, ctas_per_sm=4),
    AmpereTile(m=16, warps=4, frags_n=1, ctas_per_sm=2, split_k=2),
    AmpereTile(m=16, warps=4, frags_n=1, ctas_per_sm=1, split_k=4),
    AmpereTile(m=16, warps=4, frags_n=2, ctas_per_sm=3),
    AmpereTile(m=32, warps=4, frags_n=1, ctas_per_sm=2, split_k=2),
    AmpereTile(m=32, warps=4, frags_n=2, ctas_per_sm=3),
    AmpereTile(m=64, warps=4, frags_n=1, ctas_per_sm=1, split_k=2),
    AmpereTile(m=64, warps=4, frags_n=2, ctas_per_sm=2),
    AmpereTile(m=96, warps=4, frags_n=2, ctas_per_sm=2),
    AmpereTile(m=128, warps=4, frags_n=1, ctas_per_sm=2),
    AmpereTile(m=128, warps=8, frags_n=2, ctas_per_sm=1),
)

_MEMORY_LATENCY = 800
_STEP_LATENCY = 250  # from the barrier to the first MMA
_TILE_LATENCY = 800  # of finding a tile's rows, and of its epilogue
_L2_OVER_MEMORY = 2.5  # in bandwidth
_LAUNCH_MICROSECONDS = 3.25  # of a small kernel, with no overlap


def microseconds(tile: AmpereTile, tiles: float, rows: float, form: WeightFormat, card: Card) -> float:
    """Roughly, the time of `tiles` tiles of `rows` each. Other warps on the multiprocessor hide a latency."""
    room = form.scale_words, shared_bytes(card.capability)
    blocks = tiles * ceil_div(form.padded_n, tile.n)
    each, m = math.ceil(blocks / card.multiprocessors), tile.mma_m(rows)
    together = min(each, tile.resident(*room))
    sets, fetched = together * tile.split_k, tile.n * BLOCK_K // 2 + rows * BLOCK_K
    products = 2048 if room[1] > 99 * 1024 else 1024  # in a clock; the cards with less memory have half
    bandwidth = (
        _L2_OVER_MEMORY * card.bytes_per_microsecond / card.megahertz / min(blocks, card.multiprocessors)
    )
    multiplying = tile.n * m * BLOCK_K / products
    dequantizing = tile.n / 16 * costs.warp_tile_instructions(form) / 4
    loading = tile.warps * m * BLOCK_K / 128  # each warp reads all tokens from shared memory
    step = _STEP_LATENCY / sets + max(
        multiplying + dequantizing + loading,
        fetched / bandwidth,
        _MEMORY_LATENCY / (tile.stages(*room) - 1) / sets,
    )
    steps = ceil_div(form.padded_k, BLOCK_K * tile.split_k) * tile.split_k
    return each * (steps * step + _TILE_LATENCY / together + tile.n * m / 32 * tile.split_k) / card.megahertz


def wanted_tile_m(mean_rows: float) -> float:
    """A tile narrows to its rows, but a taller one has fewer stages, and the tallest no second block."""
    return min(max(2 * mean_rows, mean_rows + 13), 96) if mean_rows < 256 else math.inf


@functools.lru_cache(maxsize=2**14)
def decode_is_faster(tokens: int, top_k: int, routed: int, layer: LayerFormats, card: Card) -> bool:
    ours = costs.DecodeCosts(decode_issue=0.5, tiled_issue=0.8, spared=4 * _LAUNCH_MICROSECONDS)
    return costs.decode_is_faster(tokens, top_k, routed, layer, card, ours)
