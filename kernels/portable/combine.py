"""Adds each token's terms in the order of its choices, in float32, so the sum is the same in any batch."""

import triton
import triton.language as tl
from torch import Tensor

from ..device import triton_options
from ..weights import ceil_div
from .common import await_predecessor

_COLUMNS = 1024


@triton.jit
def _combine(
    Terms: tl.tensor,
    Positions: tl.tensor,
    Out: tl.tensor,
    out_stride: int,
    WIDTH: tl.constexpr,
    TOP_K: tl.constexpr,
    COLUMNS: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    across: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    token = (tl.program_id(0) // across).to(tl.int64)
    column = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)
    rows = ()
    for choice in tl.static_range(TOP_K):
        rows += (tl.load(Positions + token * TOP_K + choice, cache_modifier=".cg"),)
    await_predecessor(ARCH)
    total = tl.zeros((COLUMNS,), tl.float32)
    for choice in tl.static_range(TOP_K):
        row = rows[choice].to(tl.int64)
        total += tl.load(Terms + row * WIDTH + column, (column < WIDTH) & (row >= 0), 0.0).to(tl.float32)
    tl.store(Out + token * out_stride + column, total.to(Out.dtype.element_ty), column < WIDTH)


def combine(terms: Tensor, positions: Tensor, out: Tensor) -> None:
    """out[m] = sum over j of terms[positions[m, j]], where a position of -1 adds nothing."""
    tokens, width = out.shape
    _combine[(tokens * ceil_div(width, _COLUMNS),)](
        *(terms, positions, out, out.stride(0), width, len(terms) // tokens, _COLUMNS),
        maxnreg=64,  # left alone, ptxas saves registers by waiting for one term before it loads the next
        **triton_options(out.device),
    )
