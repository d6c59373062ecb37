"""The ops that turn rows of floats into 8 bits."""

import torch
from torch import Tensor

from .. import reference as references
from ..norm import Norm
from ..runtime import launch_cache
from ..triton import moe_gather, norm_router
from ..weights import InputMap
from .checks import check_map, check_rows, check_vectors
from .library import register
from .norm import new_norm, run_norm

_loaded: set[tuple[object, ...]] = set()


def quantize(
    x: Tensor,
    dtype: torch.dtype,
    static_scale: Tensor | None = None,
    *,
    reference: bool = False,
    input_map: InputMap | None = None,
) -> tuple[Tensor, Tensor]:
    """Quantize x [..., K] to INT8 or FP8, row by row unless there is a static scale. Returns (q, scale)."""
    pre_quant_scale = None if input_map is None else input_map.pre_quant_scale
    if input_map is not None and input_map.perm is not None:
        q, scale = _gather_rows_op(x, input_map.perm, pre_quant_scale, dtype, static_scale, reference)
    else:
        q, scale, _, _ = _quantize_rows_op(
            x, None, None, 0.0, False, dtype, static_scale, False, reference, pre_quant_scale
        )
    return q, scale if static_scale is None else static_scale


def quantize_within_op(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """`quantize` per token, for code that is never traced. The host makes no outputs that stay empty."""
    q, scales = x.new_empty(x.shape, dtype=dtype), x.new_empty((*x.shape[:-1], 1), dtype=torch.float32)
    run_norm(x, Norm(residual=None, weight=None, eps=0.0, zero_centered=False, q=q, scales=scales))
    return q, scales


def rms_norm_quant(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    eps: float,
    zero_centered: bool,
    dtype: torch.dtype,
    static_scale: Tensor | None = None,
    *,
    keep_normed: bool = True,
    reference: bool = False,
    pre_quant_scale: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
    """Residual add, RMSNorm and `quantize` in one pass. Returns (q, scale, normed values, new residual).

    A `zero_centered` weight is Gemma's, which scales by 1 + weight. The `pre_quant_scale` reaches q but not
    the normed values.
    """
    q, scale, normed, total = _quantize_rows_op(
        x, residual, weight, eps, zero_centered, dtype, static_scale, keep_normed, reference, pre_quant_scale
    )
    scale = scale if static_scale is None else static_scale
    return q, scale, normed if keep_normed else None, None if residual is None else total


def rms_norm_route(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    eps: float,
    zero_centered: bool,
    dtype: torch.dtype,
    router: Tensor,
    static_scale: Tensor | None = None,
    *,
    router_bias: Tensor | None = None,
    logits_dtype: torch.dtype | None = None,
    reference: bool = False,
    pre_quant_scale: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor]:
    """What `rms_norm_quant` returns, and the logits of a router [E, H] in the type of x or in float32.

    The logits have the router's type by default. Beyond `max_routed_tokens` they are undefined, and the
    caller multiplies the normed values with its own GEMM.
    """
    norm = x, residual, weight, eps, zero_centered, dtype, static_scale
    q, scale, normed, total, logits = _route_rows_op(
        *norm, router, router_bias, logits_dtype or router.dtype, reference, pre_quant_scale
    )
    scale = scale if static_scale is None else static_scale
    return q, scale, normed, None if residual is None else total, logits


def max_routed_tokens(router: Tensor) -> int:
    """The largest batch whose logits `rms_norm_route` computes."""
    return norm_router.max_tokens(router)


def _quantize_rows_outputs(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    eps: float,
    zero_centered: bool,
    dtype: torch.dtype,
    static_scale: Tensor | None,
    keep_normed: bool,
    reference: bool,
    pre_quant_scale: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    given = x, residual, weight, eps, zero_centered, dtype, static_scale, keep_normed, pre_quant_scale
    q, scales, normed, total = new_norm(*given)[1]
    return q, scales, normed, total


def _quantize_rows(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    eps: float,
    zero_centered: bool,
    dtype: torch.dtype,
    static_scale: Tensor | None,
    keep_normed: bool,
    reference: bool,
    pre_quant_scale: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    given = x, residual, weight, eps, zero_centered, dtype, static_scale, keep_normed, pre_quant_scale
    norm, (q, scales, normed, total) = new_norm(*given)
    run_norm(x, norm, reference)
    return q, scales, normed, total


_quantize_rows_op = register("quantize_rows", _quantize_rows, _quantize_rows_outputs)


def _check_router(x: Tensor, router: Tensor, bias: Tensor | None) -> None:
    dtype = torch.float32 if router.dtype == torch.float32 else x.dtype
    check_vectors(router, dtype, (len(router),), x.shape[-1], "router")
    check_vectors(None if bias is None else bias[None], dtype, (1,), len(router), "router's bias")


def _route_rows_outputs(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    eps: float,
    zero_centered: bool,
    dtype: torch.dtype,
    static_scale: Tensor | None,
    router: Tensor,
    bias: Tensor | None,
    logits_dtype: torch.dtype,
    reference: bool,
    pre_quant_scale: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    norm = x, residual, weight, eps, zero_centered, dtype, static_scale, True, reference, pre_quant_scale
    return *_quantize_rows_outputs(*norm), x.new_empty((*x.shape[:-1], router.shape[0]), dtype=logits_dtype)


def _route_rows(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    eps: float,
    zero_centered: bool,
    dtype: torch.dtype,
    static_scale: Tensor | None,
    router: Tensor,
    bias: Tensor | None,
    logits_dtype: torch.dtype,
    reference: bool,
    pre_quant_scale: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """A few tokens take one launch. More take the norm's own kernel, and get no logits."""
    norm = x, residual, weight, eps, zero_centered, dtype, static_scale
    given = x, residual, weight, static_scale, pre_quant_scale, router, bias
    few = x.numel() <= max_routed_tokens(router) * x.shape[-1]
    if reference or not x.numel():
        _check_router(x, router, bias)
        apart = _quantize_rows(*norm, True, reference, pre_quant_scale)
        if few:
            return *apart, references.float_mm(apart[2], router, bias).to(logits_dtype)
        return *apart, x.new_full((*x.shape[:-1], len(router)), torch.nan, dtype=logits_dtype)
    types = x.dtype, dtype, router.dtype, logits_dtype
    kind = x.device, router.shape, zero_centered, *types, *(tensor is None for tensor in given)
    first = kind not in _loaded  # it takes both ways, so that neither compiles later
    if few and not first:
        outputs = _route_rows_outputs(*norm, router, bias, logits_dtype, reference, pre_quant_scale)
    else:
        apart = _quantize_rows(*norm, True, reference, pre_quant_scale)
        outputs = *apart, x.new_empty((*x.shape[:-1], len(router)), dtype=logits_dtype)

    def work() -> None:
        check_rows(x, residual, weight, static_scale, pre_quant_scale)
        _check_router(x, router, bias)
        norm_router.norm_and_route(
            x,
            outputs,
            residual=residual,
            weight=weight,
            eps=eps,
            zero_centered=zero_centered,
            static_scale=static_scale,
            pre_quant_scale=pre_quant_scale,
            router=router,
            bias=bias,
            load_only=not few,
        )

    if few or first:
        launch_cache.run(work, ("route", eps, zero_centered, dtype, logits_dtype), given, outputs)
        _loaded.add(kind)
    return outputs


_route_rows_op = register("route_rows", _route_rows, _route_rows_outputs)


def _gather_rows_outputs(
    x: Tensor,
    perm: Tensor,
    pre_quant_scale: Tensor | None,
    dtype: torch.dtype,
    static_scale: Tensor | None,
    reference: bool,
) -> tuple[Tensor, Tensor]:
    rows = x.shape[:-1]
    return x.new_empty((*rows, perm.shape[-1]), dtype=dtype), x.new_empty((*rows, 1), dtype=torch.float32)


def _gather_rows(
    x: Tensor,
    perm: Tensor,
    pre_quant_scale: Tensor | None,
    dtype: torch.dtype,
    static_scale: Tensor | None,
    reference: bool,
) -> tuple[Tensor, Tensor]:
    input_map = InputMap(perm, pre_quant_scale)
    check_map(input_map, 1, perm.shape[-1], x, static_scale)
    q, scale = _gather_rows_outputs(x, perm, pre_quant_scale, dtype, static_scale, reference)
    if reference:
        values, scales = references.quantize(references.mapped(x, input_map), dtype, static_scale)
        return q.copy_(values), scale.copy_(scales)
    if x.numel():
        moe_gather.gather(x, input_map, static_scale=static_scale, q=q, scales=scale)
    return q, scale


_gather_rows_op = register("gather_rows", _gather_rows, _gather_rows_outputs)
