"""A layer's shared expert on its way into the routed experts' call."""

from dataclasses import dataclass, replace

from torch import Tensor

from ..kernels import ops
from ..kernels.moe import MoECall, SharedOutput
from .shared_mlp import SharedMLP


@dataclass
class FusedShared:
    mlp: SharedMLP
    routed_scale: float  # what vLLM would multiply the routed experts' sum by
    tokens: int  # the most for which it is fused
    pending: SharedMLP | SharedOutput | None = None  # what the coming call is to compute, or to add
    loaded: bool = False
    calls: int = 0  # those that computed it, counted as the layer's are

    def join(self, call: MoECall, unquantized: Tensor) -> None:
        """Put what is `pending` into the call. The layer's first call loads the kernels in any case."""
        pending, self.pending = self.pending, None
        wide = None if call.x_scale is None else unquantized
        if not self.loaded:
            ops.load_shared(replace(call, shared=self.mlp.expert(wide, self.routed_scale)))
            self.loaded = True
        if isinstance(pending, SharedMLP):
            call.shared = pending.expert(wide, self.routed_scale)
            self.calls += 1
        else:
            call.shared_output = pending
