"""Round-to-nearest quantization of float weights."""

import torch
from torch import Tensor

from ..quant_types import Element
from ..utils import ceil_div
from . import fold
from .types import SYMMETRIC_ZERO, ByteWeight, Int4Weight, pack_nibbles

# Where the search tries putting a group's extreme value, in steps from zero. Beyond 8 it is clipped.
_REACHES = (7.0, 7.4, 7.7, 8.0, 8.3, 8.6, 9.0, 9.5, 10.2)
# Weights searched at once: what a CPU's cache holds, and enough to hide a GPU's launches.
_CPU_CHUNK, _GPU_CHUNK = 2**18, 2**23
# Folding's error in a row is at most about 0.015 times the mean of (largest scale / scale)². These bounds on
# that mean, over a matrix and for a row, are well inside `fold`'s, and spare most weights the measurement.
_EVEN_MATRIX, _EVEN_ROW = 4.0, 64.0
_LEVELS = 15  # the largest whole multiplier that fits INT8 for a scale of either sign


@torch.no_grad()
def quantize_int4(weight: Tensor, group_size: int) -> Int4Weight:
    """Round `weight` [..., N, K] to symmetric INT4, searching for each group's best scale."""
    *leading, columns = weight.shape
    rows, groups = weight.reshape(-1, columns), ceil_div(columns, group_size)
    codes = rows.new_empty((len(rows), ceil_div(columns, 2)), dtype=torch.uint8)
    scales = rows.new_empty((len(rows), groups), dtype=torch.float32)
    for chunk in _chunks(rows):
        # Zeros that fill a partial group round exactly, so they do not sway its scale.
        padded = torch.nn.functional.pad(rows[chunk].float(), (0, groups * group_size - columns))
        steps, scales[chunk] = _search(padded.view(-1, groups, group_size))
        codes[chunk] = pack_nibbles(steps.flatten(1)[:, :columns].add_(SYMMETRIC_ZERO))
    return Int4Weight(codes.view(*leading, -1), scales.view(*leading, -1), None, group_size, columns)


@torch.no_grad()
def make_foldable(rounded: Int4Weight, weight: Tensor, element: Element) -> int:
    """Round again, in place, the rows of `weight` that keep `rounded` from folding. Returns their number."""
    experts = rounded.scales.view(-1, *rounded.scales.shape[-2:])
    sizes = experts.abs()
    spread = (sizes.amax(-1, keepdim=True).clamp(min=fold.SMALLEST_SCALE) / sizes).square_()
    spread = spread.masked_fill_(sizes == 0, 1).mean(-1)
    uneven = (spread.mean(-1) > _EVEN_MATRIX) | (spread.amax(-1) > _EVEN_ROW)
    count, (n, k), size = 0, weight.shape[-2:], rounded.group_size
    for expert in uneven.nonzero().flatten().tolist():
        rows, scales = weight.reshape(-1, n, k)[expert], experts[expert]
        codes = rounded.codes.view(len(experts), n, -1)[expert]
        errors = scales.new_empty(n)
        for chunk in _chunks(rows):
            groups = fold.Groups.cut(codes[chunk], scales[chunk], None, k, size, size)
            errors[chunk] = fold.row_errors(groups, *fold.fold(groups), element)
        worst = errors > fold.ROW_ERROR_BOUND
        if fold.harmful(errors.masked_fill(worst, 0)):
            worst = errors > fold.MATRIX_ERROR_BOUND
        for chosen in worst.nonzero().flatten().split(_chunks(rows)[0].stop) if worst.any() else ():
            padded = torch.nn.functional.pad(rows[chosen].float(), (0, -k % size))
            steps, scales[chosen] = _on_whole_levels(padded.unflatten(1, (-1, size)), scales[chosen])
            codes[chosen] = pack_nibbles(steps.flatten(1)[:, :k].add_(SYMMETRIC_ZERO))
            count += len(chosen)
    return count


def _on_whole_levels(groups: Tensor, searched: Tensor) -> tuple[Tensor, Tensor]:
    """Steps [N, G, size] and scales [N, G] that are whole fifteenths of a row's largest, so fold exactly.

    Each group takes the better of the two levels around its `searched` scale.
    """
    largest = searched.abs().amax(-1, keepdim=True)
    unit = torch.where(largest < fold.SMALLEST_SCALE, 0, largest / _LEVELS)
    wanted = searched.abs() / _nonzero(largest) * _LEVELS
    scales = torch.stack((wanted.floor(), wanted.ceil())).clamp_(min=1) * unit * searched.sign()
    steps = (groups / _nonzero(scales)[..., None]).round_().clamp_(-8, 7)
    lower, upper = torch.linalg.vector_norm(steps * scales[..., None] - groups, dim=-1)
    up = upper < lower
    return torch.where(up[..., None], steps[1], steps[0]), torch.where(up, scales[1], scales[0])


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


def _search(groups: Tensor) -> tuple[Tensor, Tensor]:
    """Steps -8..7 [..., size] and scales [...] with the least squared error among those tried.

    A scale's sign puts the group's extreme value on the side that has eight steps. For given steps q the best
    scale is <q, w> / <q, q>, and it leaves an error of <w, w> - <q, w>^2 / <q, q>.
    """
    low, high = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
    size = -torch.where(high > -low, high, low)
    unit = groups / _nonzero(size)
    steps = torch.empty_like(unit)
    products, norms = unit.new_empty((2, len(_REACHES), *unit.shape[:-1]))
    for reach, product, norm in zip(_REACHES, products, norms, strict=True):
        torch.mul(unit, reach, out=steps).round_().clamp_(-8, 7)
        torch.linalg.vector_norm(steps, dim=-1, out=norm)
        torch.sum(steps.mul_(unit), -1, out=product)
    fits = products / _nonzero(norms)
    best = fits.max(0, keepdim=True).indices
    step = (fits / _nonzero(norms)).gather(0, best)[0]
    torch.div(unit, _nonzero(step)[..., None], out=steps).round_().clamp_(-8, 7)
    return steps, step * size[..., 0]


def _nonzero(divisor: Tensor) -> Tensor:
    return torch.where(divisor == 0, 1.0, divisor)


def _chunks(rows: Tensor) -> list[slice]:
    """An eighth of the matrix at most, so that its float32 copies take no more memory than the matrix."""
    step = max(1, min(_CPU_CHUNK if rows.is_cpu else _GPU_CHUNK, rows.numel() // 8) // rows.shape[1])
    return [slice(start, start + step) for start in range(0, len(rows), step)]
