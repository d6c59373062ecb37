"""The packed layout that the GPU kernels read, and its inverse.

    values          uint8   [E, K / 128, N / 64, 4096]       each block of 64 rows and 128 columns
    group_scales    int16   [E, K / 128, N / 64, G, 64]      multiplier * 16 + zero point, for G = 128 / group
                    int32   (if exact)                       a float32 scale, the zero point in its last bits
                    int16   FP4: G = 64 / group              a group's byte, and that of the one 64 columns on
    channel_scales  float32 [E, N]

N and K are padded with zero weights. Blocks of the same columns are adjacent, so a tile of any height is one
copy. In a block a row has 64 bytes. Its word i holds columns 4i to 4i + 3 and the same 64 further on: the two
words that one thread feeds to the tensor core. The rows follow each other, or are interleaved: all rows'
first 16 bytes come first, and so on, which avoids bank conflicts in a kernel that copies a block as it is. In
a gated weight, gate and up rows alternate in eights, so one thread ends up with both.
"""

import torch
from torch import Tensor

from ..quant_types import FP4
from .types import BLOCK_K, BLOCK_N, FP4_SIGN, WeightFormat, pack_nibbles, unpack_nibbles


def row_order(form: WeightFormat, device: torch.device) -> Tensor:
    """The canonical row behind each packed row, or -1 for padding."""
    packed = torch.arange(form.padded_n, device=device)
    if not form.gated:
        return torch.where(packed < form.n, packed, -1)
    channel, is_up = packed // 16 * 8 + packed % 8, packed // 8 % 2
    return torch.where(channel < form.n // 2, channel + is_up * (form.n // 2), -1)


def _nibble_order(for_tables: bool, device: torch.device) -> Tensor:
    """The column behind each of a row's 128 nibbles: for look-ups in a table, or for masks."""
    columns = torch.arange(BLOCK_K, device=device).view(2, 16, 4)  # half, word, byte
    return (columns.permute(1, 0, 2) if for_tables else columns.permute(1, 2, 0)).flatten()


def _reordered(codes: Tensor, form: WeightFormat, inverse: bool) -> Tensor:
    """INT4 becomes INT8 by masks and FP8 by tables. FP4 has tables for magnitudes, and masks for signs."""

    def taken(for_tables: bool) -> Tensor:
        order = _nibble_order(for_tables, codes.device)
        return codes[..., order.argsort() if inverse else order]

    if form.weight.element == FP4:
        return taken(True) & (FP4_SIGN - 1) | taken(False) & FP4_SIGN
    return taken(form.activation.element.floating)


def pack_codes(codes: Tensor, form: WeightFormat, interleaved: bool) -> Tensor:
    """Padded codes [..., N, K], one in each byte, to blocks."""
    ordered = _reordered(codes.unflatten(-1, (-1, BLOCK_K)), form, inverse=False)
    rows = pack_nibbles(ordered).unflatten(-3, (-1, BLOCK_N)).movedim(-2, -4)
    return (rows.unflatten(-1, (4, 16)).transpose(-2, -3).flatten(-2) if interleaved else rows).flatten(-2)


def unpack_codes(blocks: Tensor, form: WeightFormat, interleaved: bool) -> Tensor:
    """The inverse of `pack_codes`."""
    if interleaved:
        blocks = blocks.unflatten(-1, (4, BLOCK_N, 16)).transpose(-2, -3).flatten(-3)
    ordered = unpack_nibbles(blocks.unflatten(-1, (BLOCK_N, -1)).movedim(-4, -2).flatten(-4, -3))
    return _reordered(ordered, form, inverse=True).flatten(-2)


def pair_scale_bytes(scales: Tensor, group_size: int) -> Tensor:
    """FP4's uint8 [..., K / group] as its int16 words."""
    return (
        scales.unflatten(-1, (-1, 2, BLOCK_K // 2 // group_size))
        .mT.contiguous()
        .flatten(-3)
        .view(torch.int16)
    )


def pack_group_scales(words: Tensor, per_block: int) -> Tensor:
    """[..., N, words] to blocks, in which rows r and r + 8 are neighbours: a thread needs both."""
    rows = words.mT.unflatten(-1, (-1, BLOCK_N // 16, 2, 8)).transpose(-1, -2).flatten(-3)
    return rows.unflatten(-3, (-1, per_block)).transpose(-2, -3)


def unpack_group_scales(blocks: Tensor) -> Tensor:
    """The inverse of `pack_group_scales`."""
    rows = blocks.transpose(-2, -3).flatten(-4, -3)
    return rows.unflatten(-1, (BLOCK_N // 16, 8, 2)).transpose(-1, -2).flatten(-4).mT
