"""A residual add, an RMSNorm and quantization to 8 bits, each if asked. A row is read once."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import quant_types, reference
from ..runtime.triton_launch import launch
from ..utils import ceil_div
from .common import pdl_launch_dependents, pdl_wait_and_launch_dependents, quantized_bytes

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
    ZERO_CENTERED: tl.constexpr,
) -> tl.tensor:
    x *= tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / WIDTH + eps)
    if ZERO_CENTERED:
        return (x * (weight.to(tl.float32) + 1)).to(DTYPE)
    else:
        return (x.to(weight.dtype).to(tl.float32) * weight.to(tl.float32)).to(DTYPE)


@triton.jit
def store_rows(
    x: tl.tensor,
    weight: tl.tensor,
    row_weights: tl.tensor,
    StaticScale: tl.tensor,
    PreQuantScale: tl.tensor,
    Q: tl.tensor,
    Scales: tl.tensor,
    Normed: tl.tensor,
    Total: tl.tensor,
    row: tl.tensor,
    rows: int,
    eps: float,
    DTYPE: tl.constexpr,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    ZERO_CENTERED: tl.constexpr,
    FP8: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """All that follows the residual add, for float32 x [ROWS, COLUMNS]. None switches a step off."""
    ROWS: tl.constexpr = x.shape[0]
    COLUMNS: tl.constexpr = x.shape[1]
    column = tl.arange(0, COLUMNS)[None, :]
    inside, place = (row < rows) & (column < WIDTH), row * WIDTH + column
    if Total is not None:
        tl.store(Total + place, x.to(DTYPE), inside)
    if weight is not None:
        normed = normalized(x, weight, eps, DTYPE, WIDTH, ZERO_CENTERED)
        if Normed is not None:
            tl.store(Normed + place, normed, inside)
        x = normed.to(tl.float32)
    if PreQuantScale is not None:
        x *= tl.load(PreQuantScale + column, column < WIDTH, 0.0)
    if Q is not None and GROUP is None:
        scales = dynamic_scales(x, FP8) if StaticScale is None else tl.load(StaticScale)
        tl.store(Q + place, quantized_bytes(x, scales, FP8, ARCH), inside)
        if row_weights is not None:
            scales *= row_weights
        if StaticScale is None:
            tl.store(Scales + row, scales, row < rows)
    elif Q is not None:
        groups = tl.reshape(x, (ROWS * COLUMNS // GROUP, GROUP))
        scales, group = dynamic_scales(groups, FP8), tl.arange(0, COLUMNS // GROUP)[None, :]
        tl.store(Q + place, tl.reshape(quantized_bytes(groups, scales, FP8, ARCH), (ROWS, COLUMNS)), inside)
        scales = tl.reshape(scales, (ROWS, COLUMNS // GROUP))
        tl.store(Scales + group * rows + row, scales, (row < rows) & (group < WIDTH // GROUP))


@triton.jit(do_not_specialize=["rows", "independent"])
def _quantize_rows(
    X: tl.tensor,
    Residual: tl.tensor,
    Weight: tl.tensor,
    StaticScale: tl.tensor,
    RowWeights: tl.tensor,
    UsedRows: tl.tensor,
    PreQuantScale: tl.tensor,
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
    GROUP: tl.constexpr,
    ZERO_CENTERED: tl.constexpr,
    FP8: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """Pointers that are None switch their step off. The stored scales are multiplied by `RowWeights`."""
    if UsedRows is not None:
        rows = tl.load(UsedRows, cache_modifier=".cg")
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    inside = (row < rows) & (column < WIDTH)
    weight = None if Weight is None else tl.load(Weight + column, column < WIDTH, 0.0)
    # The GEMM that follows can start at once: until it waits, it reads only weights and finished tiles.
    if UsedRows is not None or Weight is not None or independent != 0:
        pdl_launch_dependents(ARCH)
    if independent == 0:
        pdl_wait_and_launch_dependents(ARCH)
    x = tl.load(X + row * x_stride + column, inside, 0.0).to(tl.float32)
    row_weights = None if RowWeights is None else tl.load(RowWeights + row, row < rows)
    if Residual is not None:
        x += tl.load(Residual + row * residual_stride + column, inside, 0.0).to(tl.float32)
    store_rows(
        x=x,
        weight=weight,
        row_weights=row_weights,
        StaticScale=StaticScale,
        PreQuantScale=PreQuantScale,
        Q=Q,
        Scales=Scales,
        Normed=Normed,
        Total=Total,
        row=row,
        rows=rows,
        eps=eps,
        DTYPE=X.dtype.element_ty,
        WIDTH=WIDTH,
        GROUP=GROUP,
        ZERO_CENTERED=ZERO_CENTERED,
        FP8=FP8,
        ARCH=ARCH,
    )
    # The next kernel waits only for this one, so even an independent launch must outlast the one before.
    if tl.program_id(0) == tl.num_programs(0) - 1:
        pdl_wait_and_launch_dependents(ARCH)


def as_rows(x: Tensor) -> Tensor:
    flat = x.reshape(-1, x.shape[-1])
    return flat if flat.stride(1) == 1 else flat.contiguous()


def is_fp8(q: Tensor | None) -> bool:
    return q is not None and quant_types.Element.of(q.dtype) == quant_types.FP8


def block_shape(width: int) -> tuple[int, int, int]:
    """Rows, columns and warps. Only the width counts, so a row's sum does not depend on its batch."""
    columns = triton.next_power_of_2(width)
    rows = max(2048 // columns, 1)
    return rows, columns, min(rows * columns // 512, 16)


def quantize_rows(
    x: Tensor,
    *,
    q: Tensor | None,
    scales: Tensor | None,
    group_size: int | None = None,
    static_scale: Tensor | None = None,
    pre_quant_scale: Tensor | None = None,
    residual: Tensor | None = None,
    total: Tensor | None = None,
    weight: Tensor | None = None,
    eps: float = 0.0,
    zero_centered: bool = False,
    normed: Tensor | None = None,
    row_weights: Tensor | None = None,
    used_rows: Tensor | None = None,
    independent: bool = False,
) -> None:
    """Fill the contiguous q, scales, total and normed; see `reference.rms_norm` and `reference.quantize`.

    `independent`: the last kernel launched is ours and wrote no input of this one, so the two run together.
    `used_rows` holds how many rows of x count. It was written before the last kernel.
    With a `group_size`, the scales are [groups, rows].
    """
    if not x.numel():
        return
    x, residual = as_rows(x), None if residual is None else as_rows(residual)
    count, width = x.shape
    rows, columns, warps = block_shape(width)
    launch(
        _quantize_rows,
        (ceil_div(count, rows),),
        X=x,
        Residual=residual,
        Weight=weight,
        StaticScale=static_scale,
        RowWeights=row_weights,
        UsedRows=used_rows,
        PreQuantScale=pre_quant_scale,
        Q=None if q is None else q.view(torch.int8),
        Scales=scales,
        Normed=normed,
        Total=total,
        rows=count,
        independent=int(independent),
        x_stride=x.stride(0),
        residual_stride=0 if residual is None else residual.stride(0),
        eps=eps,
        WIDTH=width,
        ROWS=rows,
        COLUMNS=columns,
        GROUP=group_size,
        ZERO_CENTERED=zero_centered,
        FP8=is_fp8(q),
        num_warps=warps,
    )
