"""Folds FP4's group scales into 8-bit weights, and measures what that costs. The codes stay FP4.

A code's step is twice its value: 0, 1, 2, 3, 4, 6, 8 or 12, with a sign. A weight becomes `step * unit`,
rounded to INT8 or FP8, in units of one scale for each channel. A group's unit takes one byte:

    MXFP4 to INT8    the unit itself: 8, 4, 2 or 1      exact for exponents within 3 of the row's largest
    NVFP4 to INT8    sixteen times the unit, up to 169
    either to FP8    the unit as E4M3, 2^-6 to 30       MXFP4 is exact within 10 of the row's largest

A group below the least unit takes that one, with the codes that come nearest.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..quant_types import FP8, MXFP4, Element
from ..utils import round_up
from .types import BLOCK_K, FP4_SIGN, FP4_STEPS, Fp4Weight, fp4_steps, unpack_nibbles

_OWN_ERROR = 0.3  # the mean squared error of rounding normal weights to FP4, in steps
_TOP_MX, _TOP_NV = 8, 169  # the largest bytes for which 12 steps fit INT8


@dataclass(frozen=True)
class Folded:
    """Rows cut into groups, and padded with zero weights to whole blocks."""

    codes: Tensor  # uint8 [..., G, group_size]. None has a sign and the value zero
    units: Tensor  # float32 [..., G]
    scale_bytes: Tensor  # uint8 [..., G]
    channel_scales: Tensor  # float32 [...]

    def values(self, element: Element) -> Tensor:
        """The 8-bit weights that the main loop makes in registers. INT8's ties go away from zero."""
        product = fp4_steps(self.codes) * self.units[..., None]
        return (product if element.floating else (product + product.sign() / 2).trunc_()).to(element.dtype)


def unfolded(weight: Fp4Weight) -> Folded:
    """The steps as they are, for a format with exact scales. Those keep their stored bytes."""
    padding = round_up(weight.columns, BLOCK_K) - weight.columns
    codes = torch.nn.functional.pad(unpack_nibbles(weight.codes, weight.columns), (0, padding))
    codes = codes.masked_fill_(codes == FP4_SIGN, 0).unflatten(-1, (-1, weight.group_size))
    scales = torch.nn.functional.pad(weight.scales, (0, codes.shape[-2] - weight.scales.shape[-1]))
    return Folded(codes, torch.ones_like(scales, dtype=torch.float32), scales, weight.row_scales / 2)


def fold(weight: Fp4Weight, element: Element) -> Folded:
    plain = unfolded(weight)
    codes, scales = plain.codes, _used_scales(plain, weight)
    largest = scales.amax(-1, keepdim=True)
    largest = torch.where(largest > 0, largest, 1.0)
    if element.floating:  # by a power of two, which keeps E4M3 scales exact
        power = largest / torch.frexp(largest).mantissa / 2
        base, units = power / 16, scales / power * 16
        units = _raised(codes, units, 2.0**-6)
        scale_bytes = units.to(FP8.dtype).view(torch.uint8)
    elif weight.type == MXFP4:
        base, units = largest / _TOP_MX, _raised(codes, scales / largest * _TOP_MX, 1.0)
        scale_bytes = units.to(torch.uint8)
    else:
        scale_bytes = (scales / largest * _TOP_NV).round_().to(torch.uint8)
        base, units = largest * (16 / _TOP_NV), scale_bytes / 16
        codes.masked_fill_(fp4_steps(codes).abs_().mul_(units[..., None]) < 0.5, 0)
    return Folded(codes, units, scale_bytes, base[..., 0] * plain.channel_scales)


def row_errors(weight: Fp4Weight, folded: Folded, element: Element) -> Tensor:
    """As `fold.row_errors`: for each row, the mean over its groups of folding's squared error over FP4's."""
    plain = unfolded(weight)
    scales = _used_scales(plain, weight) * plain.channel_scales[..., None]
    used = scales.abs() >= torch.finfo(torch.float32).tiny * 2**10  # or the channel's scale underflows too
    values = fp4_steps(folded.codes) * folded.units[..., None] if element.floating else folded.values(element)
    unit = torch.where(used, folded.channel_scales[..., None] / scales, 0).clamp_(max=1e9)
    miss = values.float().mul_(unit[..., None]).sub_(fp4_steps(plain.codes))
    return (miss.square_().mean(-1) / _OWN_ERROR * used).sum(-1) / used.sum(-1).clamp(min=1)


def _used_scales(plain: Folded, weight: Fp4Weight) -> Tensor:
    """Writers give a group of zeros any scale, often 1. It must not set its row's range."""
    return plain.scale_bytes.view(weight.type.scale_dtype).float() * (plain.codes.amax(-1) > 0)


def _raised(codes: Tensor, units: Tensor, least: float) -> Tensor:
    """The units, with none under `least`. The `codes` of those that were are changed in place."""
    low = units < least
    wanted = fp4_steps(codes[low]) * (units[low] / least)[:, None]
    grid = wanted.new_tensor(FP4_STEPS)
    sizes = torch.bucketize(wanted.abs(), (grid[:-1] + grid[1:]) / 2)
    codes[low] = (sizes + FP4_SIGN * ((wanted < 0) & (sizes > 0))).to(torch.uint8)
    return units.clamp(min=least)
