"""The CUDA C++ back end for Ampere, Ada and consumer Blackwell. Later cards have its instructions too."""

from collections.abc import Sequence

from ..cuda import gemm as cuda_gemm
from ..cuda.moe_decode import MoEDecode
from ..cuda.sm80 import gemm as sm80_gemm
from ..gemm.problem import Gemm
from ..runtime.device import Card
from ..tuning import sm80
from ..tuning.tiles import AmpereTile
from ..weights import WeightFormat
from .cuda import CudaBackend


class Ampere(CudaBackend[AmpereTile]):
    name = "ampere"
    tile_type = AmpereTile
    tiles = sm80.TILES
    decode = MoEDecode(sm80.decode_is_faster)

    def runs_on(self, capability: int) -> bool:
        return capability >= 80

    def microseconds(
        self, tile: AmpereTile, tiles: float, rows: float, form: WeightFormat, card: Card
    ) -> float:
        return sm80.microseconds(tile, tiles, rows, form, card)

    def wanted_tile_m(self, mean_rows: float) -> float:
        return sm80.wanted_tile_m(mean_rows)

    def gemm(self, gemm: Gemm, tile: AmpereTile) -> None:
        sm80_gemm.run(gemm, tile)

    def load_gemm(self, gemm: Gemm, tiles: Sequence[AmpereTile]) -> None:
        cuda_gemm.load(sm80_gemm.build, gemm, tiles)
