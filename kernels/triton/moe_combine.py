"""Adds each token's terms in the order of its choices, in float32, so the sum is the same in any batch."""

import triton
import triton.language as tl
from torch import Tensor

from ..runtime.triton_launch import launch
from ..utils import ceil_div
from .common import pdl_wait_and_launch_dependents

_TOKENS, _COLUMNS = 2, 512  # in one program

# Terms that have been added are dropped from L2, which then need not write them to memory. That pays
# while a good part of them is still there.
_DISCARDED_BYTES = range(4 * 2**20, 80 * 2**20)
_DISCARD = tl.constexpr(
    "{ .reg .pred p; setp.ne.u32 p, $2, 0; @p discard.global.L2 [$1], 128; mov.u32 $0, 0; }"
)


@triton.jit(do_not_specialize=["tokens", "discard"])
def _combine(
    Terms: tl.tensor,
    Positions: tl.tensor,
    Weights: tl.tensor,
    Extra: tl.tensor,
    Out: tl.tensor,
    out_stride: int,
    width: int,
    tokens: int,
    discard: int,
    TOP_K: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    across = tl.cdiv(width, COLUMNS)
    token = (tl.program_id(0) // across).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None]
    column = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    places, real = Positions + token * TOP_K, token < tokens
    rows = (tl.load(places, real, -1, cache_modifier=".cg"),)
    for choice in tl.static_range(1, TOP_K):
        rows += (tl.load(places + choice, real, -1, cache_modifier=".cg"),)  # type: ignore[assignment]
    pdl_wait_and_launch_dependents(ARCH)
    total = tl.zeros((TOKENS, COLUMNS), tl.float32)
    for choice in tl.static_range(TOP_K):
        row = rows[choice].to(tl.int64)
        used = (column < width) & (row >= 0)
        term = tl.load(Terms + row * width + column, used, 0.0).to(tl.float32)
        if Weights is None:
            total += term
        else:
            total = tl.fma(term, tl.broadcast_to(tl.load(Weights + row, row >= 0, 0.0), term.shape), total)
        if Extra is not None:
            total += tl.load(Extra + (token * TOP_K + choice) * width + column, used, 0.0).to(tl.float32)
    tl.store(Out + token * out_stride + column, total.to(Out.dtype.element_ty), (column < width) & real)
    if ARCH == 90 and discard != 0:
        tl.debug_barrier()
        start = tl.program_id(0) % across * COLUMNS + 8 * tl.arange(0, COLUMNS // 8)[None, :]  # of a thread's
        for choice in tl.static_range(TOP_K):
            row = rows[choice].to(tl.int64)
            dead = (start % 64 == 0) & (start < width) & (row >= 0)
            operands = [Terms + row * width + start, dead.to(tl.int32)]
            tl.inline_asm_elementwise(_DISCARD, "=r,l,r", operands, tl.int32, False, 1)


def combine(
    terms: Tensor,
    positions: Tensor,
    out: Tensor,
    *,
    row_weights: Tensor | None = None,
    extra: Tensor | None = None,
) -> None:
    """out[m] = sum over j of terms[positions[m, j]], but for positions of -1.

    Any `row_weights` multiply the terms. An `extra` term has a row for each (m, j). Afterwards `terms` is
    undefined: L2 may have discarded it.
    """
    tokens, width = out.shape
    discard = terms.nbytes in _DISCARDED_BYTES and terms.itemsize == 2 and width % 64 == 0
    launch(
        _combine,
        (ceil_div(tokens, _TOKENS) * ceil_div(width, _COLUMNS),),
        Terms=terms,
        Positions=positions,
        Weights=row_weights,
        Extra=extra,
        Out=out,
        out_stride=out.stride(0),
        width=width,
        tokens=tokens,
        discard=int(discard),
        TOP_K=terms.shape[0] // tokens,
        TOKENS=_TOKENS,
        COLUMNS=_COLUMNS,
        maxnreg=64,  # left alone, ptxas saves registers by waiting for one term before it loads the next
    )
