"""The back end whose ops are `reference`'s."""

from ..weights import KernelWeight, WeightFormat
from ..weights.prepare import FoldedWeight
from .base import Backend


class Reference(Backend):
    name = "reference"
    launches_kernels = False

    def lay_out(self, folded: FoldedWeight, form: WeightFormat) -> KernelWeight:
        return folded.expanded(form)

    def fuses_top_k(self, gate_up: WeightFormat, router_experts: int, top_k: int) -> bool:
        return True
