"""The ops that the plugin calls. Each runs its GPU kernels, or its PyTorch reference if asked to.

All but `moe` are opaque to torch.compile, and that runs inside vLLM's own opaque op.
A dynamic activation scale is float32 [..., 1]; a static one has one element.
"""

import torch
from torch import Tensor

from . import dense, experts, replay
from . import reference as references
from .checks import check_input, check_map, check_moe, check_scale
from .library import register
from .preparation import prepare
from .routing import Chosen, Logits
from .row_ops import quantize, rms_norm_quant, rms_norm_route
from .variants import InputMap, Variant
from .weights import KernelWeight, WeightFormat

__all__ = [
    "fuses_top_k",
    "linear",
    "moe",
    "moe_scratch_bytes",
    "prepare",
    "quantize",
    "rms_norm_quant",
    "rms_norm_route",
]


def linear(
    q: Tensor, scale: Tensor, weight: KernelWeight, bias: Tensor | None, out_dtype: torch.dtype
) -> Tensor:
    """(q * scale) [..., K] times the weight transposed, plus the bias."""
    form = weight.format
    check_input(q, form)
    return torch.ops.w4a8.linear(
        q, scale, *weight.tensors, bias, form.rows, form.group_size, form.exact, form.backend, out_dtype
    )


def _linear(
    q: Tensor,
    scale: Tensor,
    values: Tensor,
    group_scales: Tensor,
    channel_scales: Tensor,
    bias: Tensor | None,
    outputs: int,
    group_size: int,
    exact: bool,
    backend: str,
    out_dtype: torch.dtype,
) -> Tensor:
    form = WeightFormat(1, outputs, q.shape[-1], group_size, q.dtype, False, backend, exact, 0.0)
    weight, flat = KernelWeight(values, group_scales, channel_scales, form), q.reshape(-1, q.shape[-1])
    check_scale(scale, len(flat), "activation")
    run = references.linear if form.reference else dense.linear
    return run(flat, scale, weight, bias, out_dtype).view(*q.shape[:-1], outputs)


register("linear", _linear, lambda q, *a: q.new_empty((*q.shape[:-1], a[5]), dtype=a[-1]))


def moe_scratch_bytes(
    tokens: int,
    top_k: int,
    gate_up: KernelWeight,
    down: KernelWeight,
    out_dtype: torch.dtype,
    gathers: bool = False,
) -> int:
    """The scratch memory that `moe` needs for this many tokens, or for any fewer. See `InputMap.gathers`."""
    if gate_up.format.reference:
        return 0
    return experts.scratch_bytes(tokens, top_k, gate_up.format, down.format, out_dtype, gathers)


def fuses_top_k(gate_up: KernelWeight, experts_in_router: int, top_k: int) -> bool:
    """Whether `moe` takes `Logits` with this weight."""
    return experts.fuses_top_k(gate_up.format, experts_in_router, top_k)


def moe(
    x: Tensor,
    scale: Tensor | None,
    gate_up: KernelWeight,
    down: KernelWeight,
    routing: Chosen | Logits,
    out: Tensor,
    expert_map: Tensor | None = None,
    down_input_scale: Tensor | None = None,
    scratch: Tensor | None = None,
    input_scale: Tensor | None = None,
    inputs: InputMap | None = None,
    variant: Variant | None = None,
) -> None:
    """Write the experts' weighted sum for (x * scale) [M, H] into `out` [M, H]; see `reference.moe`.

    Without a `scale`, x is unquantized, and is quantized here: per token, or with the static `input_scale`.
    An id that is out of range, or that `expert_map` takes to -1, adds zero. `down_input_scale` is static, for
    all experts or for each. `scratch` is uint8, of `moe_scratch_bytes`; what it holds does not matter.
    `inputs` maps an unquantized x. Without a `variant` the activation is gated SiLU, and `gate_up` is gated.
    """
    operands = x, scale, gate_up, down, routing, out, expert_map, down_input_scale, scratch, input_scale
    if gate_up.format.reference or (variant is not None and variant.adapter is not None):  # not only launches
        return _moe(*operands, inputs, variant)
    facts: list[object] = ["moe", gate_up.format, down.format]
    tensors = [x, scale, out, expert_map, down_input_scale, scratch, input_scale]
    if isinstance(routing, Logits):
        facts += routing.top_k, routing.renormalize
        tensors += routing.logits, routing.padding
    else:
        tensors += routing.ids, routing.weights
    if inputs is not None:
        tensors += inputs.order, inputs.factors
    if variant is not None:
        facts += variant.activation, variant.weight_on_input
        tensors += variant.gate_up_bias, variant.down_bias, variant.down_factors
    replay.run(
        lambda: _moe(*operands, inputs, variant), tuple(facts), tensors, gate_up.tensors + down.tensors
    )


def _moe(
    x: Tensor,
    scale: Tensor | None,
    gate_up: KernelWeight,
    down: KernelWeight,
    routing: Chosen | Logits,
    out: Tensor,
    expert_map: Tensor | None,
    down_input_scale: Tensor | None,
    scratch: Tensor | None,
    input_scale: Tensor | None,
    inputs: InputMap | None,
    variant: Variant | None,
) -> None:
    first, inputs = gate_up.format, inputs or None
    check_moe(len(x), gate_up, down, routing, out, variant)
    if down_input_scale is not None:
        check_scale(down_input_scale, first.experts, "down projection's input")
    if scale is None:
        if x.dtype != out.dtype:
            raise ValueError(f"the experts take {out.dtype} rows of {first.columns}, not {x.dtype}")
        check_map(inputs or InputMap(), first.experts, first.columns, x, input_scale)
    elif inputs:
        raise ValueError("an input map needs the unquantized input")
    else:
        check_input(x, first)
        check_scale(scale, len(x), "activation")
    routing = routing.plain()  # now, so that no copy comes between two overlapped kernels
    expert_map = None if expert_map is None else expert_map.int().contiguous()
    rest = out, expert_map, down_input_scale
    if first.reference:
        if scale is None:
            x, scale = (x, input_scale) if inputs else quantize(x, first.dtype, input_scale, reference=True)
        chosen = references.choose(routing) if isinstance(routing, Logits) else routing
        references.moe(x, scale, gate_up, down, chosen.ids, chosen.weights, *rest, inputs, variant)
    elif len(x):
        experts.moe(x, scale, gate_up, down, routing, *rest, scratch, input_scale, None, inputs, variant)
