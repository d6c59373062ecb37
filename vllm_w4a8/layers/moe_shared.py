"""A layer's shared expert on its way into the routed experts' call."""

from dataclasses import dataclass, replace

from torch import Tensor

from ..kernels import ops
from ..kernels.moe import MoECall
from .shared_mlp import SharedMLP


@dataclass
class FusedShared:
    mlp: SharedMLP
    routed_scale: float  # what vLLM would multiply the routed experts' sum by
    tokens: int  # the most for which it is fused
    wanted: bool = False  # the coming call is to compute it
    loaded: bool = False
    calls: int = 0  # those that did, counted as the layer's are

    def join(self, call: MoECall, unquantized: Tensor) -> None:
        """Put it into the call if it is `wanted`. The layer's first call loads its kernels in any case."""
        if self.loaded and not self.wanted:
            return
        expert = self.mlp.expert(None if call.x_scale is None else unquantized, self.routed_scale)
        if not self.loaded:
            ops.load_shared(replace(call, shared=expert))
            self.loaded = True
        if self.wanted:
            call.shared, self.wanted = expert, False
            self.calls += 1
