"""Small models of time, which rank tiles where no tuning file does, and choose the decode kernels."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from ..runtime.device import Card
from ..utils import ceil_div
from ..weights import BLOCK_K, LayerFormats, WeightFormat
from .tiles import Tile

_REPEATS = 0.5  # the share of an expert's further slots that read it from memory again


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


def warp_tile_instructions(form: WeightFormat) -> int:
    """Roughly, for 16 weight rows by a step, where they are made into 8-bit weights."""
    fp4, fp8 = form.weight.element.floating, form.activation.element.floating
    if fp4:
        return (68 if fp8 else 82) + (68 if fp8 else 46) * form.scale_words
    return (213 if fp8 else 150) + (41 if fp8 else 12) * form.scale_words


def _decode_instructions(form: WeightFormat) -> int:
    """The same in the decode kernels, as counted in their machine code."""
    fp4, fp8 = form.weight.element.floating, form.activation.element.floating
    if fp4:
        return 160 + 13 * form.scale_words if fp8 else 118 + 8 * form.scale_words
    small_groups = form.scale_words > 1
    return 247 + 33 * small_groups if fp8 else 112 + 16 * small_groups


def _issuing_microseconds(form: WeightFormat, instructions: int, card: Card) -> float:
    """For one expert on the whole card, whose multiprocessors each issue four instructions a clock."""
    warp_tiles = form.n / 16 * (form.padded_k / BLOCK_K + 0.6)
    return warp_tiles * instructions / (4 * card.multiprocessors * card.megahertz)


class DecodeCosts(NamedTuple):
    """The first two are warp tiles done in the time that one's instructions alone would take."""

    decode_issue: float
    tiled_issue: float
    spared: float  # the microseconds of the tiled path's further launches
    idling: float = 0.0  # the share of idle multiprocessors' bandwidth that the busy ones cannot take up


def decode_is_faster(
    tokens: int, top_k: int, routed: int, layer: LayerFormats, card: Card, costs: DecodeCosts
) -> bool:
    """Than tiles.

    The decode kernels dequantize an expert for each (token, choice) slot, and find only some repeats in L2.
    Slots that do not divide the multiprocessors evenly leave some idle.
    """
    slots, local = tokens * top_k, layer[0].experts / routed
    visited, processors = visited_experts(tokens, top_k, routed), card.multiprocessors
    fetching = local * sum(f.packed_bytes / f.experts for f in layer) / card.bytes_per_microsecond / 0.875
    first, second = (_issuing_microseconds(form, _decode_instructions(form), card) for form in layer)
    in_tiles = sum(_issuing_microseconds(form, warp_tile_instructions(form), card) for form in layer)
    shares = processors / max(processors // slots, 1) * ceil_div(slots, processors)  # a slot has whole blocks
    issuing = (shares * first + slots * second) / costs.decode_issue
    reading = (visited + _REPEATS * (slots - visited)) * fetching
    decode = max(issuing, reading * (1 + costs.idling * (shares / slots - 1)))
    tiled = visited * max(fetching, local * in_tiles / costs.tiled_issue) + costs.spared
    return tokens <= 16 and decode < tiled
