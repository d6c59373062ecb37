"""The descriptor of a MoE call."""

from dataclasses import dataclass

from torch import Tensor

from ..norm import Norm
from ..weights import InputMap, KernelWeight, WeightFormat
from .epilogue import Activation, Epilogue
from .routing import Routing
from .shared import SharedExpert, SharedOutput


@dataclass(kw_only=True, slots=True)  # not frozen, which is slower to make
class MoECall:
    """out = the experts' weighted sum for x * x_scale; see `reference.moe`.

    No op changes a call. The launch cache reads every field, so a new one needs no entry there.
    """

    x: Tensor  # [M, H]
    x_scale: Tensor | None = None  # None: x is unquantized, and the op quantizes it
    gate_up: KernelWeight  # gated if the activation is, unless there is an `epilogue`
    down: KernelWeight
    routing: Routing
    out: Tensor  # [M, H]
    activation: Activation = Activation()  # noqa: RUF009  # frozen
    gate_up_bias: Tensor | None = None  # [E, N] in the type of `out`, gates first
    down_bias: Tensor | None = None  # [E, H]; beside a `down_input_scale`, it needs an `epilogue`
    expert_map: Tensor | None = None  # each id's expert on this rank; -1 adds zero
    input_scale: Tensor | None = None  # static, for an unquantized x; None: per token
    down_input_scale: Tensor | None = None  # static, for all experts or for each; None: per row
    input_map: InputMap | None = None  # for an unquantized x
    epilogue: Epilogue | None = None  # None: the gate/up GEMM activates
    shared: SharedExpert | None = None  # for at most `ops.shared_tokens`
    shared_output: SharedOutput | None = None  # in its place, for any number of tokens
    norm: Norm | None = None  # of `out`, which is then undefined; only if `ops.fuses_norm`
    spare_sms: int = 0  # multiprocessors to leave to communication that runs meanwhile
    scratch: Tensor | None = None  # uint8, of `ops.moe_scratch_bytes`; what it holds does not matter

    @property
    def formats(self) -> tuple[WeightFormat, WeightFormat]:
        return self.gate_up.format, self.down.format

    @property
    def weighs_terms(self) -> bool:
        """Whether the sum applies the router's weights. Otherwise the down GEMM's row scales include them."""
        return self.down_bias is not None and not (self.epilogue and self.epilogue.weight_on_input)

    @property
    def gathers(self) -> bool:
        """Whether each (token, choice) slot needs its own copy of the input."""
        return self.input_map is not None and self.input_map.gathers
