"""The experts' activation, as `reference.activate` has it."""

import triton
import triton.language as tl

from ..moe import Activation


def activation_options(a: Activation | None) -> dict[str, object]:
    """The constants of a kernel that calls `activate`. Without an activation, FUNCTION is None."""
    function, a = a and a.function, a or Activation()
    return {
        "FUNCTION": function,
        "ALPHA": a.alpha,
        "BETA": a.beta,
        "LIMIT": a.limit,
        "CLAMPS_RESULT": a.clamps_result,
        "GATE_CAP": a.gate_cap,
        "UP_CAP": a.up_cap,
    }


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    return 2 * tl.sigmoid(2 * x) - 1


@triton.jit
def activate(
    x: tl.tensor,
    FUNCTION: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    CLAMPS_RESULT: tl.constexpr,
    GATE_CAP: tl.constexpr,
) -> tl.tensor:
    """Of the gate, or of the only projection."""
    if LIMIT is not None and not CLAMPS_RESULT:
        x = tl.minimum(x, LIMIT, tl.PropagateNan.ALL)
    if FUNCTION == "silu":
        y = x * tl.sigmoid(ALPHA * x)
    elif FUNCTION == "gelu":
        y = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    elif FUNCTION == "gelu_tanh":  # (1 + tanh(z)) / 2 is sigmoid(2 z)
        y = x * tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    elif FUNCTION == "relu2":
        y = tl.where(x < 0, 0.0, x * x)
    else:
        y = GATE_CAP * _tanh(x / GATE_CAP) * tl.sigmoid(x)
    if LIMIT is not None and CLAMPS_RESULT:
        y = tl.minimum(y, LIMIT, tl.PropagateNan.ALL)
    return y


@triton.jit
def up_factor(up: tl.tensor, BETA: tl.constexpr, LIMIT: tl.constexpr, UP_CAP: tl.constexpr) -> tl.tensor:
    """What multiplies the activated gate."""
    if LIMIT is not None:
        up = tl.clamp(up, -LIMIT, LIMIT, tl.PropagateNan.ALL)
    if UP_CAP is not None:
        up = UP_CAP * _tanh(up / UP_CAP)
    if BETA != 0:
        up += BETA
    return up
