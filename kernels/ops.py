"""The ops that the plugin calls. Each runs its GPU kernels, or its PyTorch reference if asked to.

`quantize`, `rms_norm_quant` and `linear` are opaque to torch.compile. `moe` runs inside vLLM's own opaque op.
A dynamic activation scale is float32 [..., 1]; a static one has one element.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from . import dense, experts
from . import reference as references
from .checks import check_input, check_map, check_moe, check_scale, check_vectors
from .portable import expert_rows, rows
from .preparation import prepare
from .routing import Chosen, Logits
from .variants import InputMap, Variant
from .weights import KernelWeight, WeightFormat

__all__ = ["fuses_top_k", "linear", "moe", "moe_scratch_bytes", "prepare", "quantize", "rms_norm_quant"]

_LIBRARY = torch.library.Library("w4a8", "FRAGMENT")


def _register(name: str, run: Callable[..., object], fake: Callable[..., object]) -> None:
    # Not `torch.library.custom_op`, whose wrappers cost more than a decode kernel takes to run.
    _LIBRARY.define(name + torch.library.infer_schema(run, mutates_args=()))
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"w4a8::{name}", fake, lib=_LIBRARY)


def quantize(
    x: Tensor,
    dtype: torch.dtype,
    static_scale: Tensor | None = None,
    reference: bool = False,
    inputs: InputMap | None = None,
) -> tuple[Tensor, Tensor]:
    """Quantize x [..., K] to INT8 or FP8, row by row unless there is a static scale. Returns (q, scale)."""
    factors = None if inputs is None else inputs.factors
    if inputs is not None and inputs.order is not None:
        q, scale = torch.ops.w4a8.gather_rows(x, inputs.order, factors, dtype, static_scale, reference)
    else:
        q, scale, _, _ = torch.ops.w4a8.quantize_rows(
            x, None, None, 0.0, False, dtype, static_scale, False, reference, factors
        )
    return q, scale if static_scale is None else static_scale


def rms_norm_quant(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    eps: float,
    plus_one: bool,
    dtype: torch.dtype,
    static_scale: Tensor | None = None,
    keep_normed: bool = True,
    reference: bool = False,
    factors: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
    """Residual add, RMSNorm and `quantize` in one pass. Returns (q, scale, normed values, new residual).

    A pre-quant scale, `factors`, reaches q but not the normed values.
    """
    q, scale, normed, total = torch.ops.w4a8.quantize_rows(
        x, residual, weight, eps, plus_one, dtype, static_scale, keep_normed, reference, factors
    )
    scale = scale if static_scale is None else static_scale
    return q, scale, normed if keep_normed else None, None if residual is None else total


def _quantize_rows_outputs(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    eps: float,
    plus_one: bool,
    dtype: torch.dtype,
    static_scale: Tensor | None,
    keep_normed: bool,
    reference: bool,
    factors: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """An op cannot return None, so an output that is not wanted is empty."""
    return (
        x.new_empty(x.shape, dtype=dtype),
        x.new_empty((*x.shape[:-1], 1) if static_scale is None else 0, dtype=torch.float32),
        x.new_empty(x.shape if keep_normed else 0),
        x.new_empty(0 if residual is None else x.shape),
    )


def _quantize_rows(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    eps: float,
    plus_one: bool,
    dtype: torch.dtype,
    static_scale: Tensor | None,
    keep_normed: bool,
    reference: bool,
    factors: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    if weight is not None and weight.shape != x.shape[-1:]:
        raise ValueError(f"a norm weight of shape {tuple(weight.shape)} does not fit rows of {x.shape[-1]}")
    if residual is not None and residual.shape != x.shape:
        raise ValueError(f"the residual has shape {tuple(residual.shape)}, the input {tuple(x.shape)}")
    if static_scale is not None:
        check_scale(static_scale, 1, "static")
    if factors is not None:
        check_vectors(factors, torch.float32, (1,), x.shape[-1], "pre-quant scale")
    outputs = _quantize_rows_outputs(
        x, residual, weight, eps, plus_one, dtype, static_scale, keep_normed, reference, factors
    )
    if not reference:
        scales, kept, total = (output if output.numel() else None for output in outputs[1:])
        rows.quantize_rows(
            x,
            residual,
            weight,
            eps,
            plus_one,
            static_scale,
            outputs[0],
            scales,
            kept,
            total,
            column_factors=factors,
        )
        return outputs
    normed, total = (x, None) if weight is None else references.rms_norm(x, residual, weight, eps, plus_one)
    quantized = references.quantize(references.mapped(normed, InputMap(None, factors)), dtype, static_scale)
    for output, value in zip(outputs, (*quantized, normed, total), strict=True):
        if output.numel() and value is not None:
            output.copy_(value)
    return outputs


_register("quantize_rows", _quantize_rows, _quantize_rows_outputs)


def _gather_rows_outputs(
    x: Tensor,
    order: Tensor,
    factors: Tensor | None,
    dtype: torch.dtype,
    static_scale: Tensor | None,
    reference: bool,
) -> tuple[Tensor, Tensor]:
    rows = x.shape[:-1]
    return x.new_empty((*rows, order.shape[-1]), dtype=dtype), x.new_empty((*rows, 1), dtype=torch.float32)


def _gather_rows(
    x: Tensor,
    order: Tensor,
    factors: Tensor | None,
    dtype: torch.dtype,
    static_scale: Tensor | None,
    reference: bool,
) -> tuple[Tensor, Tensor]:
    inputs = InputMap(order, factors)
    check_map(inputs, 1, order.shape[-1], x, static_scale)
    q, scale = _gather_rows_outputs(x, order, factors, dtype, static_scale, reference)
    if reference:
        values, scales = references.quantize(references.mapped(x, inputs), dtype, static_scale)
        return q.copy_(values), scale.copy_(scales)
    if x.numel():
        expert_rows.expand(x, inputs, static_scale, q, scale)
    return q, scale


_register("gather_rows", _gather_rows, _gather_rows_outputs)


def linear(
    q: Tensor, scale: Tensor, weight: KernelWeight, bias: Tensor | None, out_dtype: torch.dtype
) -> Tensor:
    """(q * scale) [..., K] times the weight transposed, plus the bias."""
    form = weight.format
    check_input(q, form)
    tensors = weight.values, weight.group_scales, weight.channel_scales
    return torch.ops.w4a8.linear(
        q, scale, *tensors, bias, form.rows, form.group_size, form.exact, form.backend, out_dtype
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


_register("linear", _linear, lambda q, *a: q.new_empty((*q.shape[:-1], a[5]), dtype=a[-1]))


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
