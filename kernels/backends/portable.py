"""The Triton back end, for any card and any weight."""

from collections.abc import Sequence

from torch import Tensor

from ..gemm.problem import Gemm
from ..moe import Routing, TopK
from ..moe.routing import SortedTokens
from ..runtime.device import Card
from ..triton import gemm as triton_gemm
from ..triton import moe_sort
from ..tuning import portable
from ..tuning.tiles import TritonTile
from ..weights import WeightFormat
from .base import GpuBackend


class Triton(GpuBackend[TritonTile]):
    name = "triton"
    interleaved = False
    tile_type = TritonTile
    tiles = portable.TILES

    def runs_on(self, capability: int) -> bool:
        return True

    def fuses_top_k(self, gate_up: WeightFormat, router_experts: int, top_k: int) -> bool:
        return False

    def microseconds(
        self, tile: TritonTile, tiles: float, rows: float, form: WeightFormat, card: Card
    ) -> float:
        return portable.COSTS.microseconds(tile, tiles, rows, form, card.multiprocessors)

    def wanted_tile_m(self, mean_rows: float) -> float:
        return portable.wanted_tile_m(mean_rows)

    def gemm(self, gemm: Gemm, tile: TritonTile) -> None:
        triton_gemm.run(gemm, tile)

    def load_gemm(self, gemm: Gemm, tiles: Sequence[TritonTile]) -> None:
        triton_gemm.load(gemm, tiles)

    def sort(
        self,
        routing: Routing,
        sorted_tokens: SortedTokens,
        expert_map: Tensor | None,
        down_input_scale: Tensor | None,
    ) -> None:
        assert isinstance(routing, TopK)
        moe_sort.run(routing, sorted_tokens, expert_map, down_input_scale)
