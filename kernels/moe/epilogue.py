"""What lies between the experts' two GEMMs."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

FUNCTIONS = ("silu", "gelu", "gelu_tanh", "relu2", "situ")


@dataclass(frozen=True)
class Activation:
    """function(gate) * (up + beta), or if not `gated`, function(gate); see `reference.activate`."""

    function: str = "silu"
    gated: bool = True
    alpha: float = 1.0  # SiLU is gate * sigmoid(alpha * gate)
    beta: float = 0.0
    limit: float | None = None  # clamps gate from above, and up on both sides
    clamps_result: bool = False  # the limit is for function(gate), not for gate
    gate_cap: float = 1.0  # SiTU is cap * tanh(gate / cap) * sigmoid(gate)
    up_cap: float | None = None  # up becomes cap * tanh(up / cap)

    def __post_init__(self) -> None:
        if self.function not in FUNCTIONS:
            raise ValueError(f"the activation must be one of {FUNCTIONS}, not {self.function!r}")
        if any(
            size is not None and not 0 < size < math.inf for size in (self.limit, self.gate_cap, self.up_cap)
        ):
            raise ValueError(f"an activation's limit and caps must be positive and finite: {self}")

    @property
    def linear_in_up(self) -> bool:
        return self.gated and not (self.beta or self.limit or self.up_cap)


@dataclass(frozen=True)
class Adapter:
    """Corrections to both GEMMs from unquantized inputs, as LoRA makes. Rows are (token, choice) slots.

    Column j of the weights' intermediate is the adapter's column perm[expert, j], or padding if that is -1.
    """

    gate_up: Tensor  # [slots, N], gates first: added to the gate/up GEMM's output
    down: Callable[[Tensor], Tensor]  # the intermediate [slots, I] -> [slots, H], added unweighted
    perm: Tensor | None = None  # int32


@dataclass(frozen=True, kw_only=True)
class Epilogue:
    """Steps that the gate/up GEMM cannot take. With its bias and the activation, they get their own kernel.

    The gate/up weight is then not prepared as gated.
    """

    down_pre_quant_scale: Tensor | None = None  # float32 [E, I]
    weight_on_input: bool = False  # the router's weight multiplies an expert's input, not its output
    adapter: Adapter | None = None

    def adapter_input(self, activation: Activation) -> Tensor | None:
        """Room for what the adapter's `down` reads. Slots that name no expert stay unwritten."""
        if self.adapter is None:
            return None
        slots, width = self.adapter.gate_up.shape
        return self.adapter.gate_up.new_empty(slots, width // (1 + activation.gated))
