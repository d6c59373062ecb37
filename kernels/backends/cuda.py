"""What the CUDA C++ back ends share: the weights' layout, the routing kernels and the decode kernels."""

from torch import Tensor

from ..cuda import routing as cuda_routing
from ..cuda.moe_decode import MoEDecode
from ..moe import Routing, TopK
from ..moe.routing import SortedTokens
from ..triton import moe_sort
from ..weights import WeightFormat
from .base import GpuBackend, T


class CudaBackend(GpuBackend[T]):
    interleaved = True
    decode: MoEDecode

    def takes(self, form: WeightFormat) -> bool:
        return form.n % 16 == 0 and form.k % 16 == 0 and not form.exact

    def fuses_top_k(self, gate_up: WeightFormat, router_experts: int, top_k: int) -> bool:
        experts = max(gate_up.experts, router_experts)
        return experts <= cuda_routing.MAX_EXPERTS and top_k <= cuda_routing.MAX_TOP_K

    def sort(
        self,
        routing: Routing,
        sorted_tokens: SortedTokens,
        expert_map: Tensor | None,
        down_input_scale: Tensor | None,
    ) -> None:
        if sorted_tokens.experts <= cuda_routing.MAX_EXPERTS:
            cuda_routing.run(routing, sorted_tokens, expert_map, down_input_scale)
        else:
            assert isinstance(routing, TopK)
            moe_sort.run(routing, sorted_tokens, expert_map, down_input_scale)
