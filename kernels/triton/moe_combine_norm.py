"""The experts' sum and the next layer's norm in one pass, so that the sum is never stored.

A program takes whole rows, in the norm's own shape and with its warps. So its threads add the squares in the
same order, and the bits are those of the two kernels.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..moe import SharedOutput
from ..norm import Norm
from ..runtime.triton_launch import launch
from ..utils import ceil_div
from .common import pdl_wait_and_launch_dependents
from .moe_combine import discard_terms, discards, shared_arguments, sum_terms, term_rows
from .norm_quant import block_shape, is_fp8, store_rows

# A thread holds 16 columns of every term. These limits are what fits its registers.
MAX_WIDTH, MAX_TOP_K, _REGISTERS = 8192, 16, 128


@triton.jit(do_not_specialize=["tokens", "discard", "shares"])
def _combine_and_norm(
    Terms: tl.tensor,
    Positions: tl.tensor,
    Weights: tl.tensor,
    Shared: tl.tensor,
    Gates: tl.tensor,
    Residual: tl.tensor,
    NormWeight: tl.tensor,
    StaticScale: tl.tensor,
    PreQuantScale: tl.tensor,
    Q: tl.tensor,
    Scales: tl.tensor,
    Normed: tl.tensor,
    Total: tl.tensor,
    tokens: int,
    discard: int,
    shares: int,
    routed_scale: float,
    eps: float,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
    GROUP: tl.constexpr,
    ZERO_CENTERED: tl.constexpr,
    FP8: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    rows = term_rows(Positions, token, tokens, TOP_K)
    weight = tl.load(NormWeight + column, column < WIDTH, 0.0)
    residual = tl.load(Residual + token * WIDTH + column, (token < tokens) & (column < WIDTH), 0.0)
    pdl_wait_and_launch_dependents(ARCH)
    x = sum_terms(
        Terms, Weights, None, Shared, Gates, rows, token, column, tokens, WIDTH, WIDTH, shares, routed_scale
    )
    store_rows(
        x=x.to(tl.float32) + residual.to(tl.float32),
        weight=weight,
        row_weights=None,
        StaticScale=StaticScale,
        PreQuantScale=PreQuantScale,
        Q=Q,
        Scales=Scales,
        Normed=Normed,
        Total=Total,
        row=token,
        rows=tokens,
        eps=eps,
        DTYPE=Terms.dtype.element_ty,
        WIDTH=WIDTH,
        GROUP=GROUP,
        ZERO_CENTERED=ZERO_CENTERED,
        FP8=FP8,
        ARCH=ARCH,
    )
    if ARCH == 90 and discard != 0:
        discard_terms(Terms, rows, 0, WIDTH, COLUMNS)


def takes(top_k: int, width: int, dtype: torch.dtype) -> bool:
    """Rows that are no multiple of 16 would be dealt out to the threads otherwise than in the norm."""
    return top_k <= MAX_TOP_K and width <= MAX_WIDTH and width % 16 == 0 and dtype.itemsize == 2


def combine_and_norm(
    terms: Tensor,
    positions: Tensor,
    top_k: int,
    norm: Norm,
    *,
    row_weights: Tensor | None = None,
    shared: SharedOutput | None = None,
    load_only: bool = False,
) -> None:
    """`combine`, and then the norm of its output. The residual was written before the last kernel."""
    assert norm.residual is not None
    tokens, width = norm.residual.shape
    rows, columns, warps = block_shape(width)
    launch(
        _combine_and_norm,
        (0 if load_only else ceil_div(tokens, rows),),
        Terms=terms,
        Positions=positions,
        Weights=row_weights,
        **shared_arguments(shared, norm.residual),
        Residual=norm.residual,
        NormWeight=norm.weight,
        StaticScale=norm.static_scale,
        PreQuantScale=norm.pre_quant_scale,
        Q=None if norm.q is None else norm.q.view(torch.int8),
        Scales=norm.scales,
        Normed=norm.normed,
        Total=norm.total,
        tokens=tokens,
        discard=int(discards(terms)),
        eps=norm.eps,
        TOP_K=top_k,
        WIDTH=width,
        TOKENS=rows,
        COLUMNS=columns,
        GROUP=norm.group_size,
        ZERO_CENTERED=norm.zero_centered,
        FP8=is_fp8(norm.q),
        num_warps=warps,
        maxnreg=_REGISTERS,  # as in `combine`: room to have every term in flight
    )
