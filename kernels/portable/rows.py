"""Quantizes rows to 8 bits, after a residual add and an RMSNorm if asked. A row is read once."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import reference
from ..weights import ceil_div
from .common import await_predecessor, quantized_bytes, release_successor
from .launch import launch

_SMALLEST_SCALE = tl.constexpr(reference.SMALLEST_SCALE)


@triton.jit
def dynamic_scales(x: tl.tensor, FP8: tl.constexpr) -> tl.tensor:
    # As integers, magnitudes keep their order and NaN is the largest.
    largest = tl.max(x.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 1, keep_dims=True).to(
        tl.float32, bitcast=True
    )
    scales = largest * (1 / 448.0 if FP8 else 1 / 127.0)
    return tl.where(scales < _SMALLEST_SCALE, _SMALLEST_SCALE, scales)


@triton.jit
def normalized(
    x: tl.tensor,
    weight: tl.tensor,
    eps: float,
    DTYPE: tl.constexpr,
    WIDTH: tl.constexpr,
    PLUS_ONE: tl.constexpr,
) -> tl.tensor:
    x *= tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / WIDTH + eps)
    if PLUS_ONE:
        return (x * (weight.to(tl.float32) + 1)).to(DTYPE)
    else:
        return (x.to(weight.dtype).to(tl.float32) * weight.to(tl.float32)).to(DTYPE)


@triton.jit(do_not_specialize=["rows", "independent"])
def _quantize_rows(
    X: tl.tensor,
    Residual: tl.tensor,
    Weight: tl.tensor,
    StaticScale: tl.tensor,
    Factors: tl.tensor,
    Count: tl.tensor,
    ColumnFactors: tl.tensor,
    Q: tl.tensor,
    Scales: tl.tensor,
    Normed: tl.tensor,
    Total: tl.tensor,
    rows: int,
    independent: int,
    x_stride: int,
    residual_stride: int,
    eps: float,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PLUS_ONE: tl.constexpr,
    FP8: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """Pointers that are None switch their step off. The stored scales are multiplied by `Factors`."""
    if Count is not None:
        rows = tl.load(Count, cache_modifier=".cg")
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    inside, place = (row < rows) & (column < WIDTH), row * WIDTH + column
    dtype = X.dtype.element_ty
    if Weight is not None:
        weight = tl.load(Weight + column, column < WIDTH, 0.0)
    # The product that follows can start at once: until it waits, it reads only weights and finished tiles.
    if Factors is not None or independent != 0:
        release_successor(ARCH)
    if independent == 0:
        await_predecessor(ARCH)
    x = tl.load(X + row * x_stride + column, inside, 0.0).to(tl.float32)
    if Factors is not None:
        factors = tl.load(Factors + row, row < rows)
    if Residual is not None:
        x += tl.load(Residual + row * residual_stride + column, inside, 0.0).to(tl.float32)
        tl.store(Total + place, x.to(dtype), inside)
    if Weight is not None:
        normed = normalized(x, weight, eps, dtype, WIDTH, PLUS_ONE)
        if Normed is not None:
            tl.store(Normed + place, normed, inside)
        x = normed.to(tl.float32)
    if ColumnFactors is not None:
        x *= tl.load(ColumnFactors + column, column < WIDTH, 0.0)
    scales = dynamic_scales(x, FP8) if StaticScale is None else tl.load(StaticScale)
    tl.store(Q + place, quantized_bytes(x, scales, FP8, ARCH), inside)
    if Factors is not None:
        scales *= factors
    if StaticScale is None:
        tl.store(Scales + row, scales, row < rows)
    if tl.program_id(0) == tl.num_programs(0) - 1:  # whoever waits for this kernel then waits for both
        await_predecessor(ARCH)


def as_rows(x: Tensor) -> Tensor:
    flat = x.reshape(-1, x.shape[-1])
    return flat if flat.stride(1) == 1 else flat.contiguous()


def block_shape(width: int) -> tuple[int, int, int]:
    """Rows, columns and warps. Only the width counts, so a row's sum does not depend on its batch."""
    columns = triton.next_power_of_2(width)
    rows = max(2048 // columns, 1)
    return rows, columns, min(rows * columns // 512, 16)


def quantize_rows(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    eps: float,
    plus_one: bool,
    static_scale: Tensor | None,
    q: Tensor,
    scales: Tensor | None,
    normed: Tensor | None = None,
    total: Tensor | None = None,
    factors: Tensor | None = None,
    independent: bool = False,
    column_factors: Tensor | None = None,
    used_rows: Tensor | None = None,
) -> None:
    """Fill the contiguous outputs; see `reference.rms_norm` and `reference.quantize`.

    `independent`: the last kernel launched is ours and wrote no input of this one, so the two run together.
    `used_rows` holds how many rows of x count. It was written before the last kernel.
    """
    if not x.numel():
        return
    x, residual = as_rows(x), None if residual is None else as_rows(residual)
    count, width = x.shape
    rows, columns, warps = block_shape(width)
    launch(
        _quantize_rows,
        (ceil_div(count, rows),),
        *(x, residual, weight, static_scale, factors, used_rows, column_factors),
        *(q.view(torch.int8), scales, normed, total),
        *(count, int(independent), x.stride(0), 0 if residual is None else residual.stride(0), eps),
        *(width, rows, columns, plus_one, q.dtype != torch.int8),
        num_warps=warps,
    )
