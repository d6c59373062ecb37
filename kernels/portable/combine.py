"""Adds each token's terms in the order of its choices, in float32, so the sum is the same in any batch."""

import triton
import triton.language as tl
from torch import Tensor

from ..device import triton_options
from ..weights import ceil_div
from .common import await_predecessor

_COLUMNS = 1024

# Terms that have been added are dropped from L2, which then need not write them to memory. That pays
# while a good part of them is still there.
_DISCARDED_BYTES = range(4 * 2**20, 80 * 2**20)
_DISCARD = tl.constexpr(
    "{ .reg .pred p; setp.ne.u32 p, $2, 0; @p discard.global.L2 [$1], 128; mov.u32 $0, 0; }"
)


@triton.jit(do_not_specialize=["discard"])
def _combine(
    Terms: tl.tensor,
    Positions: tl.tensor,
    Bias: tl.tensor,
    Experts: tl.tensor,
    Weights: tl.tensor,
    Extra: tl.tensor,
    Out: tl.tensor,
    out_stride: int,
    discard: int,
    WIDTH: tl.constexpr,
    TOP_K: tl.constexpr,
    COLUMNS: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    across: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    token = (tl.program_id(0) // across).to(tl.int64)
    column = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)
    rows = (tl.load(Positions + token * TOP_K, cache_modifier=".cg"),)
    for choice in tl.static_range(1, TOP_K):
        rows += (tl.load(Positions + token * TOP_K + choice, cache_modifier=".cg"),)  # type: ignore[assignment]
    await_predecessor(ARCH)
    total = tl.zeros((COLUMNS,), tl.float32)
    for choice in tl.static_range(TOP_K):
        row = rows[choice].to(tl.int64)
        total += tl.load(Terms + row * WIDTH + column, (column < WIDTH) & (row >= 0), 0.0).to(tl.float32)
        if Bias is not None:
            expert = tl.load(Experts + row, row >= 0, 0).to(tl.int64)
            bias = tl.load(Bias + expert * WIDTH + column, (column < WIDTH) & (row >= 0), 0.0).to(tl.float32)
            if Weights is not None:
                bias *= tl.load(Weights + row, row >= 0, 0.0)
            total += bias
        if Extra is not None:
            extra = Extra + (token * TOP_K + choice) * WIDTH + column
            total += tl.load(extra, (column < WIDTH) & (row >= 0), 0.0).to(tl.float32)
    tl.store(Out + token * out_stride + column, total.to(Out.dtype.element_ty), column < WIDTH)
    if ARCH == 90 and discard != 0:
        tl.debug_barrier()
        line = tl.program_id(0) % across * COLUMNS + tl.arange(0, 128) * 64
        for choice in tl.static_range(TOP_K):
            row = rows[choice].to(tl.int64)
            dead = (tl.arange(0, 128) < COLUMNS // 64) & (line < WIDTH) & (row >= 0)
            operands = [Terms + row * WIDTH + line, dead.to(tl.int32)]
            tl.inline_asm_elementwise(_DISCARD, "=r,l,r", operands, tl.int32, False, 1)


def combine(
    terms: Tensor,
    positions: Tensor,
    out: Tensor,
    bias: Tensor | None = None,
    experts: Tensor | None = None,
    weights: Tensor | None = None,
    extra: Tensor | None = None,
) -> None:
    """out[m] = sum over j of terms[positions[m, j]], but for positions of -1. This spends them.

    With a `bias` [E, H], row r also adds bias[experts[r]], times weights[r] if there are any. An `extra`
    term has a row for each (m, j).
    """
    tokens, width = out.shape
    discard = terms.nbytes in _DISCARDED_BYTES and terms.itemsize == 2 and width % 64 == 0
    _combine[(tokens * ceil_div(width, _COLUMNS),)](
        *(terms, positions, bias, experts, weights, extra, out, out.stride(0), int(discard)),
        *(width, len(terms) // tokens, _COLUMNS),
        maxnreg=64,  # left alone, ptxas saves registers by waiting for one term before it loads the next
        **triton_options(out.device),
    )
