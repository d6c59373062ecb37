"""The op that feeds a linear in block FP8 from a norm."""

import torch
from torch import Tensor

from .. import reference as references
from ..quant_types import BLOCK_FP8_INPUT
from ..runtime import launch_cache
from ..triton import norm_quant
from .checks import check_norm
from .library import register

_GROUP = BLOCK_FP8_INPUT.group.k or 0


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
    q, scales, normed, total = torch.ops.w4a8.quantize_blocks(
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
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    return (
        x.new_empty(x.shape, dtype=BLOCK_FP8_INPUT.element.dtype),
        x.new_empty((x.shape[-1] // _GROUP, x.numel() // x.shape[-1]), dtype=torch.float32),
        x.new_empty(x.shape if keep_normed else 0),
        x.new_empty(0 if residual is None else x.shape),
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
    check_norm(x, residual, weight)
    if x.shape[-1] % _GROUP:
        raise ValueError(f"rows of {x.shape[-1]} are no whole number of groups of {_GROUP}")
    q, scales, kept, total = outputs = _outputs(
        x, residual, weight, eps, zero_centered, keep_normed, reference
    )

    def work() -> None:
        norm_quant.quantize_rows(
            x,
            q=q,
            scales=scales,
            group_size=_GROUP,
            residual=residual,
            total=None if residual is None else total,
            weight=weight,
            eps=eps,
            zero_centered=zero_centered,
            normed=kept if keep_normed else None,
        )

    if not reference:
        launch_cache.run(work, ("blocks", eps, zero_centered, keep_normed), (x, residual, weight), outputs)
        return outputs
    normed, summed = references.rms_norm(x, residual, weight, eps, zero_centered)
    values, by_token = references.quantize(normed.reshape(-1, len(scales), _GROUP), q.dtype)
    for output, value in zip(
        outputs, (values.view(q.shape), by_token[..., 0].T, normed, summed), strict=True
    ):
        if output.numel() and value is not None:
            output.copy_(value)
    return outputs


register("quantize_blocks", _quantize_blocks, _outputs)
