"""Adds each token's terms in the order of its choices, in float32, so the sum is the same in any batch."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ..moe import SharedOutput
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


@triton.jit
def term_rows(Positions: tl.tensor, token: tl.tensor, tokens: int, TOP_K: tl.constexpr) -> tl.tuple:
    """For each choice, the rows that hold these tokens' terms, or -1."""
    places, real = Positions + token * TOP_K, token < tokens
    rows = (tl.load(places, real, -1, cache_modifier=".cg"),)
    for choice in tl.static_range(1, TOP_K):
        rows += (tl.load(places + choice, real, -1, cache_modifier=".cg"),)  # type: ignore[assignment]
    return rows


@triton.jit
def sum_terms(
    Terms: tl.tensor,
    Weights: tl.tensor,
    Extra: tl.tensor,
    Shared: tl.tensor,
    Gates: tl.tensor,
    rows: tl.tuple,
    token: tl.tensor,
    column: tl.tensor,
    tokens: int,
    width: int,
    shared_stride: int,
    shares: int,
    routed_scale: float,
) -> tl.tensor:
    """`shares` is 1 with `Shared`, and 2 with `Gates` too. As no constant, it needs just one build."""
    real = token < tokens
    dtype = Terms.dtype.element_ty
    shared = tl.load(Shared + token * shared_stride + column, (column < width) & real & (shares > 0), 0.0)
    gates = tl.load(Gates + token, real & (shares > 1), 1.0)
    total = tl.zeros(shared.shape, tl.float32)
    for choice in tl.static_range(len(rows)):
        row = rows[choice].to(tl.int64)
        used = (column < width) & (row >= 0)
        term = tl.load(Terms + row * width + column, used, 0.0).to(tl.float32)
        if Weights is None:
            total += term
        else:
            total = tl.fma(term, tl.broadcast_to(tl.load(Weights + row, row >= 0, 0.0), term.shape), total)
        if Extra is not None:
            total += tl.load(Extra + (token * len(rows) + choice) * width + column, used, 0.0).to(tl.float32)
    if shares > 0:
        gated = (gates.to(tl.float32) * shared.to(tl.float32)).to(dtype).to(tl.float32)
        total = tl.fma(total.to(dtype).to(tl.float32), tl.full(total.shape, routed_scale, tl.float32), gated)
    return total.to(dtype)


@triton.jit
def discard_terms(Terms: tl.tensor, rows: tl.tuple, first: int, width: int, COLUMNS: tl.constexpr) -> None:
    """Drops the program's columns, which start at `first`, once all its threads have read them."""
    tl.debug_barrier()
    start = first + 8 * tl.arange(0, COLUMNS // 8)[None, :]  # of a thread's
    for choice in tl.static_range(len(rows)):
        row = rows[choice].to(tl.int64)
        dead = (start % 64 == 0) & (start < width) & (row >= 0)
        operands = [Terms + row * width + start, dead.to(tl.int32)]
        tl.inline_asm_elementwise(_DISCARD, "=r,l,r", operands, tl.int32, False, 1)


@triton.jit(do_not_specialize=["tokens", "discard", "shares"])
def _combine(
    Terms: tl.tensor,
    Positions: tl.tensor,
    Weights: tl.tensor,
    Extra: tl.tensor,
    Shared: tl.tensor,
    Gates: tl.tensor,
    Out: tl.tensor,
    out_stride: int,
    shared_stride: int,
    width: int,
    tokens: int,
    discard: int,
    shares: int,
    routed_scale: float,
    TOP_K: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    across = tl.cdiv(width, COLUMNS)
    token = (tl.program_id(0) // across).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None]
    column = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    rows = term_rows(Positions, token, tokens, TOP_K)
    pdl_wait_and_launch_dependents(ARCH)
    total = sum_terms(
        Terms,
        Weights,
        Extra,
        Shared,
        Gates,
        rows,
        token,
        column,
        tokens,
        width,
        shared_stride,
        shares,
        routed_scale,
    )
    tl.store(Out + token * out_stride + column, total, (column < width) & (token < tokens))
    if ARCH == 90 and discard != 0:
        discard_terms(Terms, rows, tl.program_id(0) % across * COLUMNS, width, COLUMNS)


def discards(terms: Tensor) -> bool:
    return terms.nbytes in _DISCARDED_BYTES and terms.itemsize == 2 and terms.shape[1] % 64 == 0


def shared_arguments(shared: SharedOutput | None, unread: Tensor, first_column: int = 0) -> dict[str, Any]:
    """For `sum_terms`. What is absent points to `unread`, which has the type of the output."""
    gates = None if shared is None else shared.gates
    return {
        "Shared": unread if shared is None else shared.values[:, first_column:],
        "Gates": unread if gates is None else gates,
        "shares": (shared is not None) + (gates is not None),
        "routed_scale": 1.0 if shared is None else shared.routed_scale,
    }


def combine(
    terms: Tensor,
    positions: Tensor,
    out: Tensor,
    *,
    row_weights: Tensor | None = None,
    extra: Tensor | None = None,
    shared: SharedOutput | None = None,
    first_column: int = 0,
) -> None:
    """out[m] = sum over j of terms[positions[m, j]], but for positions of -1.

    Any `row_weights` multiply the terms. An `extra` term has a row for each (m, j). `out` has the `shared`
    output's columns from `first_column`. Afterwards `terms` is undefined: L2 may have discarded it.
    """
    tokens, width = out.shape
    of_shared = shared_arguments(shared, out, first_column)
    launch(
        _combine,
        (ceil_div(tokens, _TOKENS) * ceil_div(width, _COLUMNS),),
        Terms=terms,
        Positions=positions,
        Weights=row_weights,
        Extra=extra,
        **of_shared,
        Out=out,
        out_stride=out.stride(0),
        shared_stride=of_shared["Shared"].stride(0),
        width=width,
        tokens=tokens,
        discard=int(discards(terms)),
        TOP_K=terms.shape[0] // tokens,
        TOKENS=_TOKENS,
        COLUMNS=_COLUMNS,
        maxnreg=64,  # left alone, ptxas saves registers by waiting for one term before it loads the next
    )
