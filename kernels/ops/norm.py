"""The norm before a layer that takes floats, and what the ops that quantize share with it."""

import torch
from torch import Tensor

from .. import reference as references
from ..norm import Norm
from ..runtime import launch_cache
from ..triton import norm_quant
from .checks import check_rows
from .library import register


def rms_norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    eps: float,
    zero_centered: bool,
    *,
    reference: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """Residual add and RMSNorm in one pass. Returns (normed values, new residual)."""
    normed, total = _norm_rows_op(x, residual, weight, eps, zero_centered, reference)
    return normed, None if residual is None else total


def new_norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    eps: float,
    zero_centered: bool,
    dtype: torch.dtype | None = None,
    static_scale: Tensor | None = None,
    keep_normed: bool = True,
    pre_quant_scale: Tensor | None = None,
    group_size: int | None = None,
) -> tuple[Norm, list[Tensor]]:
    """A norm of rows like x with room for its outputs, and those as its op returns them.

    They are the normed values and the new residual, after q and its scales if there is a `dtype`. An op
    cannot return None, so an output that is not wanted is empty.
    """
    outputs = [x.new_empty(x.shape if keep_normed else 0), x.new_empty(0 if residual is None else x.shape)]
    norm = Norm(
        residual=residual,
        weight=weight,
        eps=eps,
        zero_centered=zero_centered,
        static_scale=static_scale,
        pre_quant_scale=pre_quant_scale,
        group_size=group_size,
        normed=outputs[0] if keep_normed else None,
        total=None if residual is None else outputs[1],
    )
    if dtype is None:
        return norm, outputs
    *rows, width = x.shape
    if group_size and width % group_size:
        raise ValueError(f"rows of {width} are no whole number of groups of {group_size}")
    shape = (width // group_size, x.numel() // width) if group_size else (*rows, 1)
    scales = x.new_empty(shape if static_scale is None else 0, dtype=torch.float32)
    norm.q, norm.scales = x.new_empty(x.shape, dtype=dtype), scales if static_scale is None else None
    return norm, [norm.q, scales, *outputs]


def run_norm(x: Tensor, norm: Norm, reference: bool = False) -> None:
    """Fill the outputs of a norm from `new_norm`."""
    given = x, norm.residual, norm.weight, norm.static_scale, norm.pre_quant_scale
    if reference:
        check_rows(*given)
        return references.norm(x, norm)

    def work() -> None:
        check_rows(*given)
        norm_quant.quantize_rows(
            x,
            q=norm.q,
            scales=norm.scales,
            group_size=norm.group_size,
            static_scale=norm.static_scale,
            pre_quant_scale=norm.pre_quant_scale,
            residual=norm.residual,
            total=norm.total,
            weight=norm.weight,
            eps=norm.eps,
            zero_centered=norm.zero_centered,
            normed=norm.normed,
        )

    dtype = None if norm.q is None else norm.q.dtype
    facts = "rows", norm.eps, norm.zero_centered, dtype, norm.group_size, norm.normed is None
    outputs = [output for output in (norm.q, norm.scales, norm.normed, norm.total) if output is not None]
    launch_cache.run(work, facts, given, outputs)


def _norm_rows_outputs(
    x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, zero_centered: bool, reference: bool
) -> tuple[Tensor, ...]:
    return tuple(new_norm(x, residual, weight, eps, zero_centered)[1])


def _norm_rows(
    x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, zero_centered: bool, reference: bool
) -> tuple[Tensor, Tensor]:
    norm, (normed, total) = new_norm(x, residual, weight, eps, zero_centered)
    run_norm(x, norm, reference)
    return normed, total


_norm_rows_op = register("norm_rows", _norm_rows, _norm_rows_outputs)
