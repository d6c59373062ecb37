"""The packed layout that the GPU kernels read, and its inverse.

    values          uint8   [E, K / 128, N / 64, 4096]       each block of 64 rows and 128 columns
    group_scales    int16   [E, K / 128, N / 64, G, 64]      multiplier * 16 + zero point, for G = 128 / group
                    int32   (if exact)                       a float32 scale, the zero point in its last bits
    channel_scales  float32 [E, N]

N and K are padded with zero weights. Blocks of the same columns are adjacent, so a tile of any height is one
copy. In a block a row has 64 bytes. Its word i holds columns 4i to 4i + 3 and the same 64 further on: the two
words that one thread feeds to the tensor core. For Triton the rows follow each other. For Hopper, which
copies a block as it is, all rows' first 16 bytes come first, and so on, which avoids bank conflicts. In a
gated weight, gate and up rows alternate in eights, so one thread ends up with both.
"""

import torch
from torch import Tensor

from .weights import BLOCK_COLUMNS, BLOCK_ROWS, WeightFormat, pack_nibbles, unpack_nibbles


def row_order(form: WeightFormat, device: torch.device) -> Tensor:
    """The canonical row behind each packed row, or -1 for padding."""
    packed = torch.arange(form.padded_rows, device=device)
    if not form.gated:
        return torch.where(packed < form.rows, packed, -1)
    channel, is_up = packed // 16 * 8 + packed % 8, packed // 8 % 2
    return torch.where(channel < form.rows // 2, channel + is_up * (form.rows // 2), -1)


def _nibble_order(dtype: torch.dtype, device: torch.device) -> Tensor:
    """The column behind each of a row's 128 nibbles. INT8 unpacks by masks, FP8 by table look-up."""
    columns = torch.arange(BLOCK_COLUMNS, device=device).view(2, 16, 4)  # half, word, byte
    return (columns.permute(1, 2, 0) if dtype == torch.int8 else columns.permute(1, 0, 2)).flatten()


def pack_codes(codes: Tensor, form: WeightFormat) -> Tensor:
    """Padded codes [..., N, K], one in each byte, to blocks."""
    ordered = codes.unflatten(-1, (-1, BLOCK_COLUMNS))[..., _nibble_order(form.dtype, codes.device)]
    rows = pack_nibbles(ordered).unflatten(-3, (-1, BLOCK_ROWS)).movedim(-2, -4)
    return (
        rows.unflatten(-1, (4, 16)).transpose(-2, -3).flatten(-2) if form.backend == "hopper" else rows
    ).flatten(-2)


def unpack_codes(blocks: Tensor, form: WeightFormat) -> Tensor:
    """The inverse of `pack_codes`."""
    if form.backend == "hopper":
        blocks = blocks.unflatten(-1, (4, BLOCK_ROWS, 16)).transpose(-2, -3).flatten(-3)
    ordered = unpack_nibbles(blocks.unflatten(-1, (BLOCK_ROWS, -1)).movedim(-4, -2).flatten(-4, -3))
    return ordered[..., _nibble_order(form.dtype, blocks.device).argsort()].flatten(-2)


def pack_group_scales(words: Tensor, group_size: int) -> Tensor:
    """[..., N, K / group] to blocks, in which rows r and r + 8 are neighbours: a thread needs both."""
    rows = words.mT.unflatten(-1, (-1, BLOCK_ROWS // 16, 2, 8)).transpose(-1, -2).flatten(-3)
    return rows.unflatten(-3, (-1, BLOCK_COLUMNS // group_size)).transpose(-2, -3)


def unpack_group_scales(blocks: Tensor) -> Tensor:
    """The inverse of `pack_group_scales`."""
    rows = blocks.transpose(-2, -3).flatten(-4, -3)
    return rows.unflatten(-1, (BLOCK_ROWS // 16, 8, 2)).transpose(-1, -2).flatten(-4).mT
