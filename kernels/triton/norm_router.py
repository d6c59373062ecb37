"""A MoE block's norm and its router in one launch, for a few tokens.

The first column of the grid is `norm_quant`'s kernel. Every other program normalizes one token again, and
multiplies it by a few rows of the router [E, H], which it fetches while the kernel before is still running.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..runtime.triton_launch import launch
from ..utils import ceil_div
from .common import pdl_wait_and_launch_dependents
from .norm_quant import _quantize_rows, as_rows, block_shape, is_fp8, normalized

_EXPERTS = 4  # in one program
_MAX_BYTES = 2**24  # each token reads the whole router from L2, so beyond this a GEMM is faster


@triton.jit(do_not_specialize=["rows"])
def _norm_and_route(
    X: tl.tensor,
    Residual: tl.tensor,
    Weight: tl.tensor,
    StaticScale: tl.tensor,
    PreQuantScale: tl.tensor,
    Router: tl.tensor,
    Bias: tl.tensor,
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
    ZERO_CENTERED: tl.constexpr,
    FP8: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    if tl.program_id(1) == 0:
        _quantize_rows(
            X=X,
            Residual=Residual,
            Weight=Weight,
            StaticScale=StaticScale,
            RowWeights=None,
            UsedRows=None,
            PreQuantScale=PreQuantScale,
            Q=Q,
            Scales=Scales,
            Normed=Normed,
            Total=Total,
            rows=rows,
            independent=0,
            x_stride=x_stride,
            residual_stride=residual_stride,
            eps=eps,
            WIDTH=WIDTH,
            ROWS=ROWS,
            COLUMNS=COLUMNS,
            GROUP=None,
            ZERO_CENTERED=ZERO_CENTERED,
            FP8=FP8,
            ARCH=ARCH,
        )
    else:
        # With the other branch's shape, x would get its layout, and the router would have to move to that.
        token, column = tl.program_id(0).to(tl.int64), tl.arange(0, COLUMNS)
        expert, inside = (tl.program_id(1) - 1) * EXPERTS + tl.arange(0, EXPERTS)[:, None], column < WIDTH
        router = tl.load(Router + expert * WIDTH + column, inside & (expert < experts), 0.0)
        weight = tl.load(Weight + column, inside, 0.0)
        if Bias is not None:
            bias = tl.load(Bias + expert, expert < experts, 0.0)
        pdl_wait_and_launch_dependents(ARCH)
        x = tl.load(X + token * x_stride + column, inside, 0.0).to(tl.float32)
        if Residual is not None:
            x += tl.load(Residual + token * residual_stride + column, inside, 0.0).to(tl.float32)
        normed = normalized(x[None, :], weight[None, :], eps, X.dtype.element_ty, WIDTH, ZERO_CENTERED)
        x = normed.to(tl.float32)
        logits = tl.sum(router.to(tl.float32) * x, 1, keep_dims=True)
        if Bias is not None:
            logits += bias.to(tl.float32)
        tl.store(Logits + token * experts + expert, logits.to(Logits.dtype.element_ty), expert < experts)


def max_tokens(router: Tensor) -> int:
    """The largest batch for which this kernel is faster than a norm and a GEMM."""
    experts, width = router.shape
    padded = 1 << (width - 1).bit_length()
    return min(_MAX_BYTES // (experts * padded * router.itemsize), 128)


def norm_and_route(
    x: Tensor,
    outputs: tuple[Tensor, Tensor, Tensor, Tensor, Tensor],
    *,
    residual: Tensor | None,
    weight: Tensor,
    eps: float,
    zero_centered: bool,
    static_scale: Tensor | None,
    pre_quant_scale: Tensor | None,
    router: Tensor,
    bias: Tensor | None,
    load_only: bool = False,
) -> None:
    """Fill the contiguous (q, scales, normed values, new residual, logits); see `reference.float_mm`."""
    x, residual = as_rows(x), None if residual is None else as_rows(residual)
    (count, width), (q, scales, normed, total, logits) = x.shape, outputs
    rows, columns, warps = block_shape(width)
    launch(
        _norm_and_route,
        (0 if load_only else count, 1 + ceil_div(len(router), _EXPERTS)),
        X=x,
        Residual=residual,
        Weight=weight,
        StaticScale=static_scale,
        PreQuantScale=pre_quant_scale,
        Router=router,
        Bias=bias,
        Q=q.view(torch.int8),
        Scales=scales if static_scale is None else None,
        Normed=normed,
        Total=None if residual is None else total,
        Logits=logits,
        rows=count,
        experts=len(router),
        x_stride=x.stride(0),
        residual_stride=0 if residual is None else residual.stride(0),
        eps=eps,
        WIDTH=width,
        ROWS=rows,
        COLUMNS=columns,
        EXPERTS=_EXPERTS,
        ZERO_CENTERED=zero_centered,
        FP8=is_fp8(q),
        num_warps=warps,
    )
