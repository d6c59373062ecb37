"""Folds INT4's group scales into 8-bit weights, and measures what that costs.

A weight becomes `(code - zero) * multiplier / 16`, rounded to INT8 or FP8, in units of one scale for each
channel. One accumulator then runs over all of K. The multiplier is a whole number, so a group that is far
smaller than its channel's largest loses precision; `harmful` says when that is too much.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..quant_types import Element
from ..utils import round_up
from .types import BLOCK_K, SYMMETRIC_ZERO, unpack_nibbles

UNIT = 16  # the multiplier that leaves `code - zero` as it is
SMALLEST_SCALE = 1e-30  # a row's largest scale counts as at least this

# Bounds on the squared error that folding adds, as a share of a group's own rounding error (scale² / 12).
MATRIX_ERROR_BOUND = 0.2  # the mean over a matrix; one group in each row 8 times the others is about here
ROW_ERROR_BOUND = 8.0  # the mean over its worst row; one group about 45 times the others


@dataclass(frozen=True)
class Groups:
    """Rows cut into whole groups of the kernels' size and padded with zero weights to whole blocks."""

    codes: Tensor  # uint8 [..., G, group_size]
    zeros: Tensor  # int16 [..., G]
    scales: Tensor  # float32 [..., G]

    @classmethod
    def cut(
        cls, codes: Tensor, scales: Tensor, zeros: Tensor | None, k: int, stored_size: int, size: int
    ) -> "Groups":
        """Subdivide the canonical form's groups of `stored_size` into groups of `size`."""
        first = torch.arange(0, round_up(k, BLOCK_K), size, device=codes.device)
        source = first.clamp(max=k - 1) // stored_size
        scales = scales.float()[..., source] * (first < k)
        if zeros is None:
            zeros = torch.full_like(scales, SYMMETRIC_ZERO, dtype=torch.uint8)
        else:
            zeros = zeros[..., source]
        codes = unpack_nibbles(codes, k)
        if k % BLOCK_K:
            padding = torch.arange(k, len(first) * size, device=codes.device) // size
            codes = torch.cat((codes, zeros[..., padding]), -1)
        return cls(codes.unflatten(-1, (-1, size)), zeros.to(torch.int16), scales)

    def steps(self) -> Tensor:
        """`code - zero`, as int16."""
        return self.codes - self.zeros[..., None]


def fold(groups: Groups) -> tuple[Tensor, Tensor]:
    """Choose int16 multipliers [..., G] and float32 channel scales [...].

    The largest multipliers that fit INT8 are tried, and so is each whole number of units for a row's largest
    group. Scales that are small multiples of one number therefore fold with no error, in any shard.
    """
    scales, zeros = groups.scales, groups.zeros
    reach = torch.maximum(zeros, 15 - zeros)
    limit = (128 * UNIT - UNIT // 2 - 1) // reach  # the instructions wrap around instead of saturating
    highest = torch.where((zeros == SYMMETRIC_ZERO) & (scales > 0), 16 * UNIT, limit)  # -8 * 16 still fits
    largest = scales.abs().amax(-1, keepdim=True).clamp(min=SMALLEST_SCALE)
    relative = scales / largest
    finest = 1 / (relative.abs() / limit).amax(-1, keepdim=True).clamp(min=1 / 256)
    whole = torch.arange(16 * UNIT, 4 * UNIT, -UNIT, device=scales.device).expand(*finest.shape[:-1], -1)
    tops = torch.cat((finest, whole), -1)[..., None]  # [..., candidates, 1]

    wanted = relative[..., None, :] * tops
    rounded = wanted.round()
    # In 8-bit steps: the rounded multiplier times a typical code, and the rounding of the product.
    error = 8 * ((rounded - wanted) / UNIT).square() + (rounded % UNIT != 0) / 12
    error = error.masked_fill(rounded.abs() > highest[..., None, :], torch.inf)
    best = (error / tops.square()).sum(-1).argmin(-1, keepdim=True)
    top = tops[..., 0].gather(-1, best)
    return (relative * top).round().to(torch.int16), (largest * UNIT / top)[..., 0]


def folded_values(steps: Tensor, multipliers: Tensor, element: Element) -> Tensor:
    """The 8-bit weights that the main loop makes in registers."""
    product = steps * multipliers[..., None]
    return (product / UNIT if element.floating else (product + UNIT // 2) >> 4).to(element.dtype)


def row_errors(groups: Groups, multipliers: Tensor, channel_scales: Tensor, element: Element) -> Tensor:
    """For each row, the mean over its groups of folding's squared error over rounding's.

    Each group is measured against its own step, so an outsized group cannot hide what it does to the others.
    FP8's rounding of the product is left out: it is as large as that of the activations, whatever the scales.
    """
    steps, used = groups.steps(), groups.scales != 0
    unit = torch.where(multipliers != 0, channel_scales[..., None] / groups.scales, 0)
    values = (
        steps * multipliers[..., None] / UNIT
        if element.floating
        else folded_values(steps, multipliers, element)
    )
    miss = values.float().mul_(unit[..., None]).sub_(steps)
    return (12 * miss.square_().mean(-1) * used).sum(-1) / used.sum(-1).clamp(min=1)


def harmful(errors: Tensor) -> bool:
    """Whether row errors [experts, N] call for exact scales."""
    return bool((errors.mean(-1).max() > MATRIX_ERROR_BOUND) | (errors.max() > ROW_ERROR_BOUND))


def exact_scales(groups: Groups) -> Tensor:
    """The float32 scales without their last four bits, where the packed layout keeps the zero point.

    Scales that were stored in 16 bits are unchanged.
    """
    return (groups.scales.view(torch.int32) & ~15).view(torch.float32)
