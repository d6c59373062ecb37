"""The op that feeds a linear in block FP8 from a norm."""

from torch import Tensor

from ..quant_types import BLOCK_FP8_INPUT
from .library import register
from .norm import new_norm, run_norm

_DTYPE, _GROUP = BLOCK_FP8_INPUT.element.dtype, BLOCK_FP8_INPUT.group.k


def rms_norm_quant_blocks(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    eps: float,
    zero_centered: bool,
    *,
    keep_normed: bool = True,
    reference: bool = False,
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
    """As `rms_norm_quant`, in FP8 with a scale for each 128 columns.

    The scales are [tokens, groups] with the tokens adjacent, as CUTLASS reads them.
    """
    q, scales, normed, total = _quantize_blocks_op(
        x, residual, weight, eps, zero_centered, keep_normed, reference
    )
    return q, scales.T, normed if keep_normed else None, None if residual is None else total


def _outputs(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    eps: float,
    zero_centered: bool,
    keep_normed: bool,
    reference: bool,
) -> tuple[Tensor, ...]:
    return tuple(
        new_norm(x, residual, weight, eps, zero_centered, _DTYPE, None, keep_normed, None, _GROUP)[1]
    )


def _quantize_blocks(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    eps: float,
    zero_centered: bool,
    keep_normed: bool,
    reference: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    given = x, residual, weight, eps, zero_centered, _DTYPE
    norm, (q, scales, normed, total) = new_norm(*given, keep_normed=keep_normed, group_size=_GROUP)
    run_norm(x, norm, reference)
    return q, scales, normed, total


_quantize_blocks_op = register("quantize_blocks", _quantize_blocks, _outputs)
