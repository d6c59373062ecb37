"""Rearranges a shard's columns until each group is a run, which is all that the kernels can multiply.

Activation ordering scatters a group's columns, and a shard may cut a group anywhere. So the columns are
sorted by group, and each run is padded to a whole group of the kernels'. The input must follow: `InputMap`.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ..kernels.quant_types import QuantType
from ..kernels.utils import ceil_div, round_up
from ..kernels.weights import (
    BLOCK_K,
    Fp4Weight,
    InputMap,
    Int4Weight,
    NibbleWeight,
    pack_nibbles,
    unpack_nibbles,
)

_GROUP_SIZES = (128, 64, 32)


def even_group_size(start: int, count: int, total: int, stored: int) -> int | None:
    """The size of equal groups into which the stored ones divide these columns, if there is one."""
    if count == total:
        return stored
    if start // stored == (start + count - 1) // stored:
        return count
    size = math.gcd(start, count, stored)
    return size if size % 32 == 0 else None


def parts_agree(vectors: Tensor | None) -> bool:
    """Whether the projections in a matrix have the same vector [..., parts, K]."""
    return vectors is None or bool((vectors == vectors[..., :1, :]).all())


def arrange(
    codes: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    groups: Tensor,
    factors: Tensor | None,
    part_rows: Sequence[int],
) -> tuple[Int4Weight, InputMap]:
    """Sort the columns of matrices [B, N, ...] by `groups` [B, parts, K], and `factors` along with them.

    Parts that need different inputs each get a copy of the columns, in which the other parts' rows are zero.
    """
    count = groups.shape[-1]
    if parts_agree(groups) and parts_agree(factors):
        groups, factors = groups[:, 0].long(), None if factors is None else factors[:, 0]
    else:
        parts = torch.arange(len(part_rows), device=codes.device)
        owner = parts.repeat_interleave(parts.new_tensor(part_rows))
        groups = (groups + parts[:, None] * scales.shape[-1]).flatten(1)
        scales = torch.cat([scales * (owner == part)[:, None] for part in parts], -1)
        zeros = None if zeros is None else zeros.repeat(1, 1, len(parts))
        factors = None if factors is None else factors.flatten(1)

    order, run_groups, size = _sort(groups, scales.shape[-1])
    plain = torch.arange(count, device=order.device)
    unmoved = groups.shape[1] == count and bool((order[:, :count] == plain).all())
    if not unmoved:
        sources = order.clamp(min=0)
        factors = None if factors is None else factors.gather(1, sources)
        sources %= count
        codes = torch.stack(
            [pack_nibbles(unpack_nibbles(c)[:, s]) for c, s in zip(codes, sources, strict=True)]
        )
        order, count = torch.where(order < 0, -1, sources).int(), order.shape[1]
    index = run_groups[:, None, : ceil_div(count, size)].expand(-1, scales.shape[1], -1)
    weight = Int4Weight(
        codes, scales.gather(2, index), None if zeros is None else zeros.gather(2, index), size, count
    )
    return weight, InputMap(None if unmoved else order, factors)


def arranged_shape(groups: Tensor, known: int) -> tuple[int, int, bool]:
    """K and the group size that `arrange` gives columns in these `groups` [K], and whether any moves."""
    order, _, size = _sort(groups[None], known)
    moved = not order[0, : len(groups)].equal(torch.arange(len(groups)))
    return order.shape[1] if moved else len(groups), size, moved


def _sort(groups: Tensor, known: int) -> tuple[Tensor, Tensor, int]:
    """Each new column's source or -1, each new group's stored one, and the largest size with no waste."""
    runs = groups.new_zeros((len(groups), known)).scatter_add_(1, groups, torch.ones_like(groups))
    lengths = {size: (runs + size - 1) // size * size for size in _GROUP_SIZES}
    widths = {size: int(padded.sum(1).max()) for size, padded in lengths.items()}
    size = next(s for s in _GROUP_SIZES if widths[s] <= round_up(min(widths.values()), BLOCK_K))
    padding = lengths[size] - runs
    ordered, sources = groups.sort(stable=True)
    places = torch.arange(groups.shape[1], device=groups.device) + (padding.cumsum(1) - padding).gather(
        1, ordered
    )
    order = groups.new_full((len(groups), widths[size]), -1).scatter_(1, places, sources)
    return (
        order,
        groups.new_zeros((len(groups), widths[size] // size)).scatter_(1, places // size, ordered),
        size,
    )


def fp4_padding(start: int, count: int, total: int, size: int) -> tuple[int, int]:
    """The zero columns before and after a shard. FP4's groups keep their size, so a cut one is filled up."""
    before = start % size
    whole = count == total or (not before and count % 16 == 0)  # which the CUDA kernels ask of K
    return before, 0 if whole else -(before + count) % size


def padded_fp4(
    codes: Tensor, scales: Tensor, row_scales: Tensor, kind: QuantType, count: int, padding: tuple[int, int]
) -> tuple[Fp4Weight, InputMap]:
    """From a shard's `count` columns, and the scales of every group that it touches."""
    if not any(padding):
        return Fp4Weight(codes, scales, row_scales, kind, count), InputMap()
    matrices = codes.reshape(-1, *codes.shape[-2:])
    padded = torch.stack(
        [pack_nibbles(torch.nn.functional.pad(unpack_nibbles(m, count), padding)) for m in matrices]
    )
    order = torch.nn.functional.pad(torch.arange(count, device=codes.device).int(), padding, value=-1)
    weight = Fp4Weight(padded.view(*codes.shape[:-1], -1), scales, row_scales, kind, len(order))
    return weight, InputMap(order.repeat(len(matrices), 1))


def gate_up_rows(weight: NibbleWeight, order: Tensor | None, gated: bool, interleaved: bool) -> Tensor:
    """For each expert, the rows that give its down matrix the columns in `order`: the gates, then the ups."""
    width = weight.rows // (1 + gated)
    if order is None:
        order = torch.arange(width, device=weight.codes.device).expand(len(weight.codes), -1)
    halves = (2 * order, 2 * order + 1) if interleaved else (order, order + width)
    return torch.cat([half.masked_fill(order < 0, -1) for half in halves[: 1 + gated]], 1).long()


def take_rows(weight: NibbleWeight, rows: Tensor) -> NibbleWeight:
    """The `rows` [E, N'] of each expert. Row -1 is zero."""
    taken = weight[torch.arange(len(rows), device=rows.device)[:, None], rows]
    if isinstance(taken, Fp4Weight):
        return replace(taken, row_scales=taken.row_scales * (rows >= 0))
    return replace(taken, scales=taken.scales * (rows >= 0)[..., None])
