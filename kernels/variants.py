"""How a layer can depart from the plain case, which is gated SiLU on an input that is quantized as it is."""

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


@dataclass(frozen=True)
class Adapter:
    """Corrections to both products from unquantized inputs, as LoRA makes. Rows are (token, choice) slots.

    Column j of the weights' intermediate is the adapter's column order[expert, j], or padding if that is -1.
    """

    gate_up: Tensor  # [slots, N], gates first: added to the gate/up products
    down: Callable[
        [Tensor], Tensor
    ]  # the intermediate [slots, I] -> [slots, H], added to the output as it is
    order: Tensor | None = None  # int32


@dataclass(frozen=True)
class Variant:
    """What lies between the experts' two products. The gate/up weight is then not prepared as gated."""

    activation: Activation = Activation()  # frozen
    gate_up_bias: Tensor | None = None  # [E, N]
    down_bias: Tensor | None = None  # [E, H]
    down_factors: Tensor | None = None  # float32 [E, I]: the down projection's pre-quant scale
    weight_on_input: bool = False  # the router's weight multiplies an expert's input, not its output
    adapter: Adapter | None = None

    def adapter_input(self) -> Tensor | None:
        """Room for what the adapter's `down` reads. Slots that name no expert stay unwritten."""
        if self.adapter is None:
            return None
        slots, width = self.adapter.gate_up.shape
        return self.adapter.gate_up.new_empty(slots, width // (1 + self.activation.gated))


@dataclass(frozen=True)
class InputMap:
    """Column j of what a weight meets is x[order[j]] * factors[j], or zero where the order is -1.

    Each tensor is contiguous, and has a row for each expert or one for all. An empty map is false.
    """

    order: Tensor | None = None  # int32
    factors: Tensor | None = None  # float32

    def __bool__(self) -> bool:
        return self.order is not None or self.factors is not None

    @property
    def gathers(self) -> bool:
        """Whether it takes more than one vector of factors, which is all that the fused norm can apply."""
        return self.order is not None or (self.factors is not None and len(self.factors) > 1)

    def shared(self) -> "InputMap":
        """The same map, with one row of factors if every expert has that row, and none if they are all 1."""
        if self.factors is None or bool((self.factors == 1).all()):
            return InputMap(self.order)
        same = bool((self.factors == self.factors[0]).all())
        return InputMap(self.order, self.factors[:1].clone()) if same else self
