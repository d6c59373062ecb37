"""The next decoder layer's norm on its way into the experts' call."""

from dataclasses import dataclass, field

from torch import Tensor

from ..kernels import ops
from ..kernels.moe import MoECall
from ..kernels.norm import Norm


@dataclass
class NextNorm:
    pending: Norm | None = None  # of the coming call's output
    unwritten: Tensor | None = None  # the output of a call that has taken it
    loaded: bool = False
    fuses: dict[int, bool] = field(default_factory=dict)  # by the number of tokens, to spare the host
    calls: int = 0  # those that took it, counted as the layer's are

    def join(self, call: MoECall, final: bool) -> None:
        """Put what is `pending` into the call if that can take it, and nothing is still to be added.

        The layer's first call never does. It loads the fused kernel and runs the two others.
        """
        if self.pending is None or not (tokens := len(call.out)):
            return
        if not self.loaded:
            ops.load_norm(call, self.pending)
            self.loaded = True
        elif final:
            if (fuses := self.fuses.get(tokens)) is None:
                fuses = self.fuses[tokens] = ops.fuses_norm(call)
            if fuses:
                call.norm, self.unwritten = self.pending, call.out
                self.calls += 1
