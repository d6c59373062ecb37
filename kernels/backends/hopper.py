"""The CUDA C++ back end for compute capability 9.0."""

from collections.abc import Sequence

from ..cuda import gemm as cuda_gemm
from ..cuda.moe_decode import MoEDecode
from ..cuda.sm90 import gemm as sm90_gemm
from ..gemm.problem import Gemm
from ..runtime.device import Card
from ..tuning import sm90
from ..tuning.tiles import HopperTile
from ..weights import WeightFormat
from .cuda import CudaBackend


class Hopper(CudaBackend[HopperTile]):
    name = "hopper"
    tile_type = HopperTile
    tiles = sm90.TILES
    decode = MoEDecode(sm90.decode_is_faster)

    def runs_on(self, capability: int) -> bool:
        return capability == 90

    def microseconds(
        self, tile: HopperTile, tiles: float, rows: float, form: WeightFormat, card: Card
    ) -> float:
        return sm90.COSTS.microseconds(tile, tiles, rows, form, card.multiprocessors)

    def wanted_tile_m(self, mean_rows: float) -> float:
        return sm90.wanted_tile_m(mean_rows)

    def down_pass_n(self, slots: int, down: WeightFormat) -> int:
        return sm90.down_pass_n(slots, down)

    def gemm(self, gemm: Gemm, tile: HopperTile) -> None:
        sm90_gemm.run(gemm, tile)

    def load_gemm(self, gemm: Gemm, tiles: Sequence[HopperTile]) -> None:
        cuda_gemm.load(sm90_gemm.build, gemm, tiles)
