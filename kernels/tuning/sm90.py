"""Tiles and heuristics of the Hopper back end. Unless they say otherwise, the constants are an H100's."""

import functools
import math

from ..gemm.problem import Gemm
from ..runtime.device import Card
from ..weights import LayerFormats, WeightFormat
from . import costs
from .costs import DecodeCosts, GemmCosts
from .tiles import HopperTile

TILES = (
    HopperTile(m=16, warp_groups=1, frags_n=1, gather_warps=1, ctas_per_sm=4),
    HopperTile(m=16, warp_groups=1, frags_n=1, gather_warps=1, ctas_per_sm=4, split_k=2),
    HopperTile(m=16, warp_groups=1, frags_n=1, gather_warps=1, ctas_per_sm=1),
    HopperTile(m=16, warp_groups=1, frags_n=1, gather_warps=1, ctas_per_sm=1, split_k=2),
    HopperTile(m=16, warp_groups=1, frags_n=2, gather_warps=1, ctas_per_sm=2),
    HopperTile(m=16, warp_groups=1, frags_n=2, gather_warps=1, ctas_per_sm=3),
    HopperTile(m=16, warp_groups=1, frags_n=2, gather_warps=1, ctas_per_sm=2, split_k=4),
    HopperTile(m=16, warp_groups=2, frags_n=2, gather_warps=3, ctas_per_sm=1),
    HopperTile(m=32, warp_groups=1, frags_n=2, gather_warps=1, ctas_per_sm=2),
    HopperTile(m=32, warp_groups=2, frags_n=2, gather_warps=3, ctas_per_sm=2),
    HopperTile(m=48, warp_groups=2, frags_n=2, gather_warps=3, ctas_per_sm=2),
    HopperTile(m=64, warp_groups=1, frags_n=1, gather_warps=3, ctas_per_sm=2),
    HopperTile(m=64, warp_groups=1, frags_n=1, gather_warps=3, ctas_per_sm=2, split_k=2),
    HopperTile(m=64, warp_groups=1, frags_n=1, gather_warps=3, ctas_per_sm=1),
    HopperTile(m=64, warp_groups=1, frags_n=1, gather_warps=3, ctas_per_sm=1, split_k=2),
    HopperTile(m=64, warp_groups=2, frags_n=2, gather_warps=3, ctas_per_sm=1),
    HopperTile(m=128, warp_groups=1, frags_n=1, gather_warps=3, ctas_per_sm=2),
    HopperTile(m=128, warp_groups=1, frags_n=1, gather_warps=3, ctas_per_sm=1),
    HopperTile(m=128, warp_groups=2, frags_n=1, gather_warps=3, ctas_per_sm=1),
    HopperTile(m=128, warp_groups=2, frags_n=2, gather_warps=3, ctas_per_sm=1),
    HopperTile(m=160, warp_groups=2, frags_n=2, gather_warps=3, ctas_per_sm=1),
)

COSTS = GemmCosts(
    dequantize_rate=600,
    mma_rate=50_000,
    fetch_rate=90_000,
    epilogue=0.25,
    split_k=0.6,
    split_k_step=0.05,
    latency=0.2,
    latency_step=0.07,
    crowding=1.3,
)

_DECODE_COSTS = DecodeCosts(decode_issue=0.55, tiled_issue=0.7, spared=10, idling=0.4)  # fits an H200 too


def wanted_tile_m(mean_rows: float) -> float:
    """A tile narrows to its rows, so it leaves room for a popular expert. A taller one has fewer stages."""
    if mean_rows <= 26:
        return min(4 * mean_rows, 64)
    return 128 if mean_rows <= 110 else math.inf


@functools.lru_cache(maxsize=2**14)
def decode_is_faster(tokens: int, top_k: int, routed: int, layer: LayerFormats, card: Card) -> bool:
    return costs.decode_is_faster(tokens, top_k, routed, layer, card, _DECODE_COSTS)


def down_pass_n(slots: int, down: WeightFormat) -> int:
    """Few enough channels that their terms stay in L2 between the down GEMM and the sum.

    Each pass reads the whole intermediate again, which pays only if that stays in L2 as well.
    """
    return down.n if slots * down.k > 2**24 else max(2**24 // slots // 512, 1) * 512


def prefetch_blocks(gemm: Gemm) -> int:
    """How many blocks of each expert memory can deliver while the tokens are being routed."""
    experts, tokens = gemm.weight.format.experts, gemm.x.shape[0]
    if gemm.sources is None or 5 * gemm.out.shape[0] < experts:
        return 0
    megabytes = 10 if tokens <= 32 else 14
    return min(megabytes * 2**20, gemm.weight.values.numel()) // experts // 4096


def next_prefetch_bytes(expert_bytes: int) -> int:
    """How much of the down weight memory can deliver as the gate/up GEMM ends. Large experts end slowly."""
    return (20 if expert_bytes > 2**24 else 8) * 2**20
