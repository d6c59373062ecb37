"""Turns the canonical form into a `KernelWeight`, a few rows at a time."""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from . import folding, layout
from .device import capability
from .folding import Groups
from .reference import LARGEST
from .weights import BLOCK_COLUMNS, BLOCK_ROWS, Int4Weight, KernelWeight, WeightFormat, round_up

Chunk = tuple[slice, slice]  # experts, rows


def prepare(
    weight: Int4Weight, dtype: torch.dtype, gated: bool = False, kernels: str = "auto", exact: bool = False
) -> KernelWeight:
    """Lay a weight out for activations of `dtype`, with folded scales unless `exact` or if folding harms.

    A gated weight has its gate rows first and then its up rows. `kernels` is "triton", "reference", or
    "auto", which takes the Hopper loop on such a card if the scales fold and both sizes are multiples of 16.
    """
    _check(weight, dtype, gated)
    if weight.codes.ndim == 2:
        zeros = None if weight.zeros is None else weight.zeros[None]
        weight = Int4Weight(weight.codes[None], weight.scales[None], zeros, weight.group_size, weight.columns)
    experts, device = len(weight.codes), weight.codes.device
    per_channel = weight.group_size >= weight.columns
    size = BLOCK_COLUMNS if per_channel else math.gcd(weight.group_size, BLOCK_COLUMNS)

    def cut(chunk: tuple[slice, slice | Tensor]) -> Groups:
        zeros = None if weight.zeros is None else weight.zeros[chunk]
        return Groups.cut(
            weight.codes[chunk], weight.scales[chunk], zeros, weight.columns, weight.group_size, size
        )

    groups_in_row = round_up(weight.columns, BLOCK_COLUMNS) // size
    multipliers = torch.empty(experts, weight.rows, groups_in_row, dtype=torch.int16, device=device)
    channel_scales = torch.empty(experts, weight.rows, dtype=torch.float32, device=device)
    errors = torch.empty_like(channel_scales)
    for chunk in _chunks(experts, weight.rows, weight.columns, device):
        groups = cut(chunk)
        multipliers[chunk], channel_scales[chunk] = folding.fold(groups)
        errors[chunk] = folding.row_errors(groups, multipliers[chunk], channel_scales[chunk], dtype)

    exact, error = exact or folding.harmful(errors), float(errors.mean(-1).max())
    if kernels == "auto":
        aligned = weight.rows % 16 == 0 and weight.columns % 16 == 0
        kernels = "hopper" if capability(device) == 90 and aligned and not exact else "triton"
    form = WeightFormat(experts, weight.rows, weight.columns, size, dtype, gated, kernels, exact, error)
    if exact:
        multipliers.fill_(folding.UNIT)
        channel_scales.fill_(1)
    return (_expand if form.reference else _pack)(cut, multipliers, channel_scales, form)


def _check(weight: Int4Weight, dtype: torch.dtype, gated: bool) -> None:
    if dtype not in LARGEST:
        raise ValueError(f"activations must be one of {list(LARGEST)}, not {dtype}")
    if gated and weight.rows % 2:
        raise ValueError(f"a gated weight needs as many up rows as gate rows, but has {weight.rows} in all")
    if weight.columns * 128 * 127 >= 2**31:
        raise ValueError(f"{weight.columns} columns could overflow the 32-bit accumulator")
    if not weight.scales.isfinite().all():
        raise ValueError("the weight's scales hold NaN or infinity")
    if weight.zeros is not None and weight.zeros.max() > 15:
        raise ValueError(f"zero points must be within 0..15, but one is {int(weight.zeros.max())}")


def _chunks(experts: int, rows: int, columns: int, device: torch.device) -> Iterator[Chunk]:
    """Whole blocks of rows: few enough for a CPU's cache, or a small part of a layer on a GPU."""
    budget = min(2**20 if device.type == "cpu" else 2**25, experts * rows * columns // 8)
    height = max(budget // columns // BLOCK_ROWS, 1) * BLOCK_ROWS
    depth = max(height // rows, 1)
    for expert in range(0, experts, depth):
        for row in range(0, rows, height):
            yield slice(expert, expert + depth), slice(row, row + height)


Cut = Callable[[tuple[slice, slice | Tensor]], Groups]


def _expand(cut: Cut, multipliers: Tensor, channel_scales: Tensor, form: WeightFormat) -> KernelWeight:
    values = multipliers.new_empty((form.experts, form.rows, form.columns), dtype=form.dtype)
    scales = channel_scales.new_empty(multipliers.shape if form.exact else (form.experts, 0))
    for chunk in _chunks(form.experts, form.rows, form.columns, values.device):
        groups = cut(chunk)
        folded = folding.folded_values(groups.steps(), multipliers[chunk], form.dtype)
        values[chunk] = folded.flatten(-2)[..., : form.columns]
        if form.exact:
            scales[chunk] = folding.exact_scales(groups)
    return KernelWeight(values, scales, channel_scales, form)


def _pack(cut: Cut, multipliers: Tensor, channel_scales: Tensor, form: WeightFormat) -> KernelWeight:
    order = layout.row_order(form, multipliers.device)
    blocks = (form.experts, form.padded_columns // BLOCK_COLUMNS, form.padded_rows // BLOCK_ROWS)
    values = order.new_empty((*blocks, BLOCK_ROWS * BLOCK_COLUMNS // 2), dtype=torch.uint8)
    word = torch.int32 if form.exact else torch.int16
    scales = order.new_empty((*blocks, BLOCK_COLUMNS // form.group_size, BLOCK_ROWS), dtype=word)
    for experts, rows in _chunks(form.experts, form.padded_rows, form.columns, values.device):
        # Padding repeats the last row; its channel scale of zero silences it.
        source = (experts, order[rows])
        target = (experts, slice(None), slice(rows.start // BLOCK_ROWS, rows.stop // BLOCK_ROWS))
        groups = cut(source)
        words = folding.exact_scales(groups).view(word) if form.exact else multipliers[source] * 16
        values[target] = layout.pack_codes(groups.codes.flatten(-2), form)
        scales[target] = layout.pack_group_scales(words | groups.zeros, form.group_size)
    return KernelWeight(values, scales, (channel_scales[:, order] * (order >= 0)).contiguous(), form)
