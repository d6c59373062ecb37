"""Small models of time, which rank tiles where no tuning file does, and choose the decode kernels."""

import math
from dataclasses import dataclass

from ..runtime.device import Card
from ..utils import ceil_div
from ..weights import BLOCK_K, LayerFormats, WeightFormat
from .tiles import Tile


@dataclass(frozen=True, kw_only=True)
class GemmCosts:
    """One multiprocessor's rates and delays, in microseconds. A step is 128 of K. Only the ratios matter."""

    dequantize_rate: float  # weight rows of a step
    mma_rate: float  # outputs of a step
    fetch_rate: float  # bytes from L2
    epilogue: float  # of a tile
    split_k: float  # for each further thread block
    split_k_step: float
    latency: float  # of a tile, which another resident block hides
    latency_step: float
    crowding: float  # the factor by which two long blocks that land on one multiprocessor slow a single wave

    def microseconds(
        self, tile: Tile, tiles: float, rows: float, form: WeightFormat, processors: int
    ) -> float:
        """Roughly, the time of `tiles` tiles of `rows` each, if memory kept up."""
        steps = form.padded_k / BLOCK_K / tile.split_k
        waves = math.ceil(tiles * ceil_div(form.padded_n, tile.n) * tile.split_k / processors)
        step = max(
            tile.n / self.dequantize_rate,
            tile.n * tile.mma_m(rows) / self.mma_rate,
            (tile.n * BLOCK_K // 2 + rows * BLOCK_K) / self.fetch_rate,
        )
        busy = waves * (steps * step + self.epilogue)
        busy += (tile.split_k - 1) * (self.split_k + steps * self.split_k_step)
        if waves == 1 and tile.ctas_per_sm > 1 and steps >= 24:
            busy *= self.crowding
        return busy + ceil_div(waves, tile.ctas_per_sm) * (steps * self.latency_step + self.latency)


def visited_experts(tokens: int, top_k: int, experts: int) -> float:
    """How many experts get a token, on average, under even routing."""
    return experts * (1 - (1 - min(top_k / experts, 1)) ** tokens)


@dataclass(frozen=True, kw_only=True)
class DecodeCosts:
    """Rates are one multiprocessor's warp tiles (16 weight rows by a step) in a microsecond."""

    decode_rate: float
    tiled_rate: float
    launches: float  # microseconds, of those that the decode kernels save

    def decode_is_faster(self, tokens: int, top_k: int, routed: int, layer: LayerFormats, card: Card) -> bool:
        """The decode kernels give every (token, choice) slot the same share of the chip."""
        visited = visited_experts(tokens, top_k, routed) * layer[0].experts / routed
        warp_tiles = (
            sum(form.n / 16 * (form.padded_k / BLOCK_K + 0.6) for form in layer) / card.multiprocessors
        )
        fetching = (
            sum(form.packed_bytes / form.experts for form in layer) / card.bytes_per_microsecond / 0.875
        )
        tiled = visited * max(fetching, warp_tiles / self.tiled_rate) + self.launches
        return tokens <= 16 and tokens * top_k * warp_tiles / self.decode_rate < tiled
