"""A MoE block's norm and its router in one launch, for a few tokens.

The first column of the grid is `rows.py`'s kernel. Every other program normalizes one token again, and
multiplies it by a few rows of the router [E, H], which it fetches while the kernel before is still running.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..weights import ceil_div
from .common import await_predecessor
from .launch import launch
from .rows import _quantize_rows, as_rows, block_shape, normalized

_EXPERTS = 4  # in one program
_MOST_PRODUCTS = 2**23  # each token reads the whole router from L2, so beyond this a matrix product is faster


@triton.jit(do_not_specialize=["rows"])
def _norm_and_route(
    X: tl.tensor,
    Residual: tl.tensor,
    Weight: tl.tensor,
    StaticScale: tl.tensor,
    ColumnFactors: tl.tensor,
    Router: tl.tensor,
    Q: tl.tensor,
    Scales: tl.tensor,
    Normed: tl.tensor,
    Total: tl.tensor,
    Logits: tl.tensor,
    rows: int,
    experts: int,
    x_stride: int,
    residual_stride: int,
    eps: float,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    EXPERTS: tl.constexpr,
    PLUS_ONE: tl.constexpr,
    FP8: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    if tl.program_id(1) == 0:
        _quantize_rows(
            *(X, Residual, Weight, StaticScale, None, None, ColumnFactors, Q, Scales, Normed, Total),
            *(rows, 0, x_stride, residual_stride, eps, WIDTH, ROWS, COLUMNS, PLUS_ONE, FP8, ARCH),
        )
    else:
        # With the other branch's shape, x would get its layout, and the router would have to move to that.
        token, column = tl.program_id(0).to(tl.int64), tl.arange(0, COLUMNS)
        expert, inside = (tl.program_id(1) - 1) * EXPERTS + tl.arange(0, EXPERTS)[:, None], column < WIDTH
        router = tl.load(Router + expert * WIDTH + column, inside & (expert < experts), 0.0)
        weight = tl.load(Weight + column, inside, 0.0)
        await_predecessor(ARCH)
        x = tl.load(X + token * x_stride + column, inside, 0.0).to(tl.float32)
        if Residual is not None:
            x += tl.load(Residual + token * residual_stride + column, inside, 0.0).to(tl.float32)
        normed = normalized(x[None, :], weight[None, :], eps, X.dtype.element_ty, WIDTH, PLUS_ONE)
        x = normed.to(tl.float32)
        logits = tl.sum(router.to(tl.float32) * x, 1, keep_dims=True)
        tl.store(Logits + token * experts + expert, logits.to(Logits.dtype.element_ty), expert < experts)


def most_tokens(router: Tensor) -> int:
    """The largest batch for which this kernel is faster than a norm and a matrix product."""
    experts, width = router.shape
    padded = 1 << (width - 1).bit_length()
    return min(_MOST_PRODUCTS // (experts * padded), 128)


def norm_and_route(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    eps: float,
    plus_one: bool,
    static_scale: Tensor | None,
    column_factors: Tensor | None,
    router: Tensor,
    outputs: tuple[Tensor, Tensor, Tensor, Tensor, Tensor],
    load_only: bool = False,
) -> None:
    """Fill the contiguous (q, scales, normed values, new residual, logits); see `reference.router_logits`."""
    x, residual = as_rows(x), None if residual is None else as_rows(residual)
    (count, width), (q, scales, normed, total, logits) = x.shape, outputs
    rows, columns, warps = block_shape(width)
    launch(
        _norm_and_route,
        (0 if load_only else count, 1 + ceil_div(len(router), _EXPERTS)),
        *(x, residual, weight, static_scale, column_factors, router, q.view(torch.int8)),
        *(scales if static_scale is None else None, normed, None if residual is None else total, logits),
        *(count, len(router), x.stride(0), 0 if residual is None else residual.stride(0), eps),
        *(width, rows, columns, _EXPERTS, plus_one, q.dtype != torch.int8),
        num_warps=warps,
    )
