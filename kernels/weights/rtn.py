"""Round-to-nearest quantization of float weights."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..quant_types import Element
from ..utils import ceil_div
from . import fold
from .types import ByteWeight, Int4Weight, pack_nibbles

# The steps that the search tries to spread a group's range over. Beyond 15, its ends are clipped.
_SPANS = (14.2, 14.7, 15.2, 15.7, 16.2, 16.8, 17.6)
# Weights searched at once: what a CPU's cache holds, and enough to hide a GPU's launches.
_CPU_CHUNK, _GPU_CHUNK = 2**18, 2**23
# Folding's error in a row is at most about 0.03 times the mean of (largest scale / scale)². These bounds on
# that mean, over a matrix and for a row, are well inside `fold`'s, and spare most weights the measurement.
_EVEN_MATRIX, _EVEN_ROW = 4.0, 64.0
_LARGEST_FOLDED = 120  # units in a row's largest weight, which leaves half a step of room in INT8


@torch.no_grad()
def quantize_int4(weight: Tensor, group_size: int) -> Int4Weight:
    """Round `weight` [..., N, K] to INT4, searching for each group's best scale and zero point."""
    *leading, columns = weight.shape
    rows, groups = weight.reshape(-1, columns), ceil_div(columns, group_size)
    codes = rows.new_empty((len(rows), ceil_div(columns, 2)), dtype=torch.uint8)
    scales = rows.new_empty((len(rows), groups), dtype=torch.float32)
    zeros = torch.empty_like(scales, dtype=torch.uint8)
    for chunk in _chunks(rows):
        # Zeros that fill a partial group round exactly, so they do not sway its scale.
        padded = torch.nn.functional.pad(rows[chunk].float(), (0, groups * group_size - columns))
        found, scales[chunk], zeros[chunk] = _search(padded.view(-1, groups, group_size))
        codes[chunk] = pack_nibbles(found.flatten(1)[:, :columns])
    codes, scales, zeros = (tensor.view(*leading, -1) for tensor in (codes, scales, zeros))
    return Int4Weight(codes, scales, zeros, group_size, columns)


@torch.no_grad()
def make_foldable(rounded: Int4Weight, weight: Tensor, element: Element) -> int:
    """Round again, in place, the rows of `weight` that keep `rounded` from folding. Returns their number."""
    assert rounded.zeros is not None
    experts = rounded.scales.view(-1, *rounded.scales.shape[-2:])
    spread = (experts.amax(-1, keepdim=True).clamp(min=fold.SMALLEST_SCALE) / experts).square_()
    spread = spread.masked_fill_(experts == 0, 1).mean(-1)
    uneven = (spread.mean(-1) > _EVEN_MATRIX) | (spread.amax(-1) > _EVEN_ROW)
    count, (n, k), size = 0, weight.shape[-2:], rounded.group_size
    for expert in uneven.nonzero().flatten().tolist():
        rows, scales = weight.reshape(-1, n, k)[expert], experts[expert]
        codes, zeros = (part.view(len(experts), n, -1)[expert] for part in (rounded.codes, rounded.zeros))
        errors = scales.new_empty(n)
        for chunk in _chunks(rows):
            groups = fold.Groups.cut(codes[chunk], scales[chunk], zeros[chunk], k, size, size)
            errors[chunk] = fold.row_errors(groups, *fold.fold(groups), element)
        worst = errors > fold.ROW_ERROR_BOUND
        if fold.harmful(errors.masked_fill(worst, 0)):
            worst = errors > fold.MATRIX_ERROR_BOUND
        for chosen in worst.nonzero().flatten().split(_chunks(rows)[0].stop) if worst.any() else ():
            padded = torch.nn.functional.pad(rows[chosen].float(), (0, -k % size))
            found, scales[chosen], points = _on_whole_levels(padded.unflatten(1, (-1, size)), scales[chosen])
            codes[chosen], zeros[chosen] = pack_nibbles(found.flatten(1)[:, :k]), points.to(zeros.dtype)
            count += len(chosen)
    return count


class Ranges(NamedTuple):
    """The ends [..., G] of a row's groups, with zero between them."""

    low: Tensor
    high: Tensor

    @classmethod
    def of(cls, groups: Tensor) -> "Ranges":
        return cls(groups.amin(-1).clamp_(max=0), groups.amax(-1).clamp_(min=0))

    def largest(self) -> Tensor:
        """Each row's largest magnitude, [..., 1]."""
        return torch.maximum(self.high, -self.low).amax(-1, keepdim=True)

    def levels(self, unit: Tensor, *multiples: Tensor) -> tuple[Tensor, Tensor]:
        """Scales that fold exactly and their zero points, [candidates, ..., G].

        The scales are these whole `multiples` of a row's `unit`, held to 1..15. A zero point centres the
        codes on its group's range, as far as all their values then fit INT8.
        """
        held = torch.stack(multiples).clamp_(1, 15)
        middles, reach = (self.low + self.high) / 2 / _nonzero(unit), (127 / held).floor().clamp(max=15)
        return held * unit, (7.5 - middles / held).round().clamp(15 - reach, reach)


def _on_whole_levels(groups: Tensor, searched: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Codes [N, G, size], scales [N, G] that are whole multiples of a row's unit, and zero points.

    They fold exactly. Each group takes the better of the two multiples around its `searched` scale.
    """
    ranges = Ranges.of(groups)
    unit = ranges.largest() / _LARGEST_FOLDED
    unit = torch.where(unit < fold.SMALLEST_SCALE, 0, unit)
    wanted = searched / _nonzero(unit)
    scales, zeros = ranges.levels(unit, wanted.floor(), wanted.ceil())
    codes = (groups / _nonzero(scales)[..., None]).round_().add_(zeros[..., None]).clamp_(0, 15)
    lower, upper = torch.linalg.vector_norm((codes - zeros[..., None]) * scales[..., None] - groups, dim=-1)
    up = upper < lower
    return (
        codes[1].where(up[..., None], codes[0]),
        scales[1].where(up, scales[0]),
        zeros[1].where(up, zeros[0]),
    )


@torch.no_grad()
def quantize_8bit(weight: Tensor, element: Element) -> ByteWeight:
    """Round `weight` [..., N, K] to INT8 or FP8, with each channel's largest value at the type's."""
    largest, dtype = element.largest, element.dtype
    rows = weight.reshape(-1, weight.shape[-1])
    values = torch.empty_like(rows, dtype=dtype)
    scales = rows.new_empty((len(rows), 1), dtype=torch.float32)
    for chunk in _chunks(rows):
        floats = rows[chunk].float()
        scales[chunk] = _nonzero(floats.abs().amax(-1, keepdim=True)) / largest
        scaled = (floats / scales[chunk]).clamp_(-largest, largest)
        values[chunk] = (scaled if element.floating else scaled.round_()).to(dtype)
    return ByteWeight(values.view(weight.shape), scales.view(*weight.shape[:-1], 1))


def _search(groups: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Codes 0..15 [..., size], scales [...] and zero points with the least squared error among those tried.

    For given steps q, a code less its zero point, the best scale is <q, w> / <q, q>. It leaves an error of
    <w, w> - <q, w>^2 / <q, q>.
    """
    low, high = (end[..., None] for end in Ranges.of(groups))
    size = high - low
    unit, middle = groups / _nonzero(size), (low + high) / 2 / _nonzero(size)
    zeros = torch.stack([(7.5 - middle * span).round_().clamp_(0, 15) for span in _SPANS])
    steps = torch.empty_like(unit)
    products, norms = unit.new_empty((2, len(_SPANS), *unit.shape[:-1]))
    for span, zero, product, norm in zip(_SPANS, zeros, products, norms, strict=True):
        torch.mul(unit, span, out=steps).round_().add_(zero).clamp_(0, 15).sub_(zero)
        torch.linalg.vector_norm(steps, dim=-1, out=norm)
        torch.sum(steps.mul_(unit), -1, out=product)
    fits = products / _nonzero(norms)
    best = fits.max(0, keepdim=True).indices
    step, zero = (fits / _nonzero(norms)).gather(0, best)[0], zeros[..., 0].gather(0, best)[0]
    torch.div(unit, _nonzero(step)[..., None], out=steps).round_().add_(zero[..., None]).clamp_(0, 15)
    return steps, step * size[..., 0], zero


def _nonzero(divisor: Tensor) -> Tensor:
    return torch.where(divisor == 0, 1.0, divisor)


def _chunks(rows: Tensor) -> list[slice]:
    """An eighth of the matrix at most, so that its float32 copies take no more memory than the matrix."""
    step = max(1, min(_CPU_CHUNK if rows.is_cpu else _GPU_CHUNK, rows.numel() // 8) // rows.shape[1])
    return [slice(start, start + step) for start in range(0, len(rows), step)]
