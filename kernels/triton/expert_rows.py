"""For kernels that know each row's expert and end by quantizing it.

A program takes one row of one tile of the `SortedTokens`, and holds that row whole.
"""

import triton
import triton.language as tl
from torch import Tensor

from ..moe.routing import SortedTokens
from .common import quantized_bytes
from .norm_quant import dynamic_scales, is_fp8


@triton.jit
def locate(Tiles: tl.tensor, tile_m: int) -> tuple:
    """This program's expert and row, and whether there is such a row."""
    tile, offset = tl.program_id(0) // tile_m, tl.program_id(0) % tile_m
    used, entry = tile < tl.load(Tiles), Tiles + 4 * (1 + tile)
    expert, first, rows = tl.load(entry, used, 0), tl.load(entry + 1, used, 0), tl.load(entry + 2, used, 0)
    return expert.to(tl.int64), (first + offset).to(tl.int64), offset < rows


@triton.jit
def store_quantized(
    x: tl.tensor,
    Static: tl.tensor,
    index: int,
    Q: tl.tensor,
    inside: tl.tensor,
    FP8: tl.constexpr,
    ARCH: tl.constexpr,
) -> tl.tensor:
    """Returns the scale [1, 1] of the row x [1, COLUMNS]."""
    if Static is None:
        scale = dynamic_scales(x, FP8)
    else:
        scale = tl.zeros((1, 1), tl.float32) + tl.load(Static + index)
    tl.store(Q, quantized_bytes(x, scale, FP8, ARCH), inside)
    return scale


def row_options(q: Tensor) -> dict[str, int]:
    columns = triton.next_power_of_2(q.shape[-1])
    shape = {"WIDTH": q.shape[-1], "COLUMNS": columns, "FP8": is_fp8(q)}
    return {**shape, "num_warps": min(max(columns // 512, 1), 16)}


def row_grid(sorted_tokens: SortedTokens) -> tuple[int]:
    return ((sorted_tokens.tiles.shape[0] - 1) * sorted_tokens.tile_m,)


def expert_stride(tensor: Tensor | None) -> int:
    """From one expert's row to the next one's, or 0 if they share it."""
    return 0 if tensor is None or tensor.shape[0] == 1 else tensor.stride(0)
