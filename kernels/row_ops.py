"""The ops that turn rows of floats into 8 bits; `ops` is their public place."""

import torch
from torch import Tensor

from . import reference as references
from . import replay
from .checks import check_map, check_scale, check_vectors
from .library import register
from .portable import expert_rows, norm_router, rows
from .variants import InputMap

_loaded: set[tuple[object, ...]] = set()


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


def rms_norm_route(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    eps: float,
    plus_one: bool,
    dtype: torch.dtype,
    router: Tensor,
    static_scale: Tensor | None = None,
    reference: bool = False,
    factors: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor]:
    """What `rms_norm_quant` returns, and the logits of a router [E, H] that has the type of x."""
    q, scale, normed, total, logits = torch.ops.w4a8.route_rows(
        x, residual, weight, eps, plus_one, dtype, static_scale, router, reference, factors
    )
    scale = scale if static_scale is None else static_scale
    return q, scale, normed, None if residual is None else total, logits


def _check_rows(
    x: Tensor, residual: Tensor | None, weight: Tensor | None, static: Tensor | None, factors: Tensor | None
) -> None:
    if weight is not None and weight.shape != x.shape[-1:]:
        raise ValueError(f"a norm weight of shape {tuple(weight.shape)} does not fit rows of {x.shape[-1]}")
    if residual is not None and residual.shape != x.shape:
        raise ValueError(f"the residual has shape {tuple(residual.shape)}, the input {tuple(x.shape)}")
    if static is not None:
        check_scale(static, 1, "static")
    check_vectors(factors, torch.float32, (1,), x.shape[-1], "pre-quant scale")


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
    outputs = _quantize_rows_outputs(
        x, residual, weight, eps, plus_one, dtype, static_scale, keep_normed, reference, factors
    )

    def work() -> None:
        _check_rows(x, residual, weight, static_scale, factors)
        q, (scales, kept, total) = outputs[0], (output if output.numel() else None for output in outputs[1:])
        rows.quantize_rows(
            x, residual, weight, eps, plus_one, static_scale, q, scales, kept, total, column_factors=factors
        )

    if not reference:
        facts = "rows", eps, plus_one, dtype, keep_normed
        replay.run(work, facts, (x, residual, weight, static_scale, factors), outputs)
        return outputs
    _check_rows(x, residual, weight, static_scale, factors)
    normed, total = (x, None) if weight is None else references.rms_norm(x, residual, weight, eps, plus_one)
    quantized = references.quantize(references.mapped(normed, InputMap(None, factors)), dtype, static_scale)
    for output, value in zip(outputs, (*quantized, normed, total), strict=True):
        if output.numel() and value is not None:
            output.copy_(value)
    return outputs


register("quantize_rows", _quantize_rows, _quantize_rows_outputs)


def _route_rows_outputs(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    eps: float,
    plus_one: bool,
    dtype: torch.dtype,
    static_scale: Tensor | None,
    router: Tensor,
    reference: bool,
    factors: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    norm = x, residual, weight, eps, plus_one, dtype, static_scale, True, reference, factors
    return *_quantize_rows_outputs(*norm), x.new_empty((*x.shape[:-1], router.shape[0]))


def _route_rows(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    eps: float,
    plus_one: bool,
    dtype: torch.dtype,
    static_scale: Tensor | None,
    router: Tensor,
    reference: bool,
    factors: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """A few tokens take one launch. More take the norm's kernel and PyTorch's product."""
    check_vectors(router, x.dtype, (router.shape[0],), x.shape[-1], "router")
    norm, given = (x, residual, weight, eps, plus_one), (x, residual, weight, static_scale, factors, router)
    launches = not reference and x.numel() > 0
    few = launches and x.numel() <= norm_router.most_tokens(router) * x.shape[-1]
    kind = x.device, x.dtype, router.shape, plus_one, dtype, *(tensor is None for tensor in given)
    first = launches and kind not in _loaded  # it takes both ways, so that neither compiles later
    if few and not first:
        outputs = _route_rows_outputs(*norm, dtype, static_scale, router, reference, factors)
    else:
        apart = _quantize_rows(*norm, dtype, static_scale, True, reference, factors)
        multiply = references.router_logits if reference else torch.nn.functional.linear
        outputs = *apart, multiply(apart[2], router)

    def work() -> None:
        _check_rows(x, residual, weight, static_scale, factors)
        norm_router.norm_and_route(*norm, static_scale, factors, router, outputs, load_only=not few)

    if few or first:
        replay.run(work, ("route", eps, plus_one, dtype), given, outputs)
        _loaded.add(kind)
    return outputs


register("route_rows", _route_rows, _route_rows_outputs)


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


register("gather_rows", _gather_rows, _gather_rows_outputs)
