"""The CUDA C++ back end for compute capability 9.0."""

from collections.abc import Sequence

from torch import Tensor

from ..cuda import routing as cuda_routing
from ..cuda.moe_decode import MoEDecode
from ..cuda.sm90 import gemm as sm90_gemm
from ..gemm.problem import Gemm
from ..moe import Routing, TopK
from ..moe.routing import SortedTokens
from ..runtime.nvrtc import Target
from ..triton import moe_sort
from ..tuning import sm90
from ..tuning.tiles import HopperTile
from ..weights import WeightFormat
from .base import GpuBackend


class Hopper(GpuBackend[HopperTile]):
    name = "hopper"
    target = Target(architecture="sm_90a", shared_bytes=227 * 1024)
    interleaved = True
    tile_type = HopperTile
    tiles = sm90.TILES
    costs = sm90.COSTS
    decode: MoEDecode = MoEDecode(target, sm90.decode_is_faster)

    def runs_on(self, capability: int) -> bool:
        return capability == 90

    def takes(self, form: WeightFormat) -> bool:
        return form.n % 16 == 0 and form.k % 16 == 0 and not form.exact

    def fuses_top_k(self, gate_up: WeightFormat, router_experts: int, top_k: int) -> bool:
        experts = max(gate_up.experts, router_experts)
        return experts <= cuda_routing.MAX_EXPERTS and top_k <= cuda_routing.MAX_TOP_K

    def wanted_tile_m(self, mean_rows: float) -> float:
        return sm90.wanted_tile_m(mean_rows)

    def down_pass_n(self, slots: int, down: WeightFormat) -> int:
        return sm90.down_pass_n(slots, down)

    def gemm(self, gemm: Gemm, tile: HopperTile) -> None:
        sm90_gemm.run(self.target, gemm, tile)

    def load_gemm(self, gemm: Gemm, tiles: Sequence[HopperTile]) -> None:
        sm90_gemm.load(self.target, gemm, tiles)

    def sort(
        self,
        routing: Routing,
        sorted_tokens: SortedTokens,
        expert_map: Tensor | None,
        down_input_scale: Tensor | None,
    ) -> None:
        if sorted_tokens.experts <= cuda_routing.MAX_EXPERTS:
            cuda_routing.run(self.target, routing, sorted_tokens, expert_map, down_input_scale)
        else:
            assert isinstance(routing, TopK)
            moe_sort.run(routing, sorted_tokens, expert_map, down_input_scale)
