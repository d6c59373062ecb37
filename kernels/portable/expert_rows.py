"""Two passes that know each row's expert: making its input, and its activation. Both end by quantizing.

A program takes one row of one tile of the `Schedule`, and holds that row whole.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..routing import Schedule
from ..variants import InputMap, Variant
from .common import await_predecessor, quantized_bytes
from .launch import launch
from .rows import as_rows, dynamic_scales


@triton.jit
def _locate(Tiles: tl.tensor, tile_rows: int) -> tuple:
    """This program's expert and row, and whether there is such a row."""
    tile, offset = tl.program_id(0) // tile_rows, tl.program_id(0) % tile_rows
    used, entry = tile < tl.load(Tiles), Tiles + 4 * (1 + tile)
    expert, first, rows = tl.load(entry, used, 0), tl.load(entry + 1, used, 0), tl.load(entry + 2, used, 0)
    return expert.to(tl.int64), (first + offset).to(tl.int64), offset < rows


@triton.jit
def _store_quantized(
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


@triton.jit(do_not_specialize=["tile_rows"])
def _expand(
    X: tl.tensor,
    Tiles: tl.tensor,
    Sources: tl.tensor,
    Order: tl.tensor,
    Factors: tl.tensor,
    Static: tl.tensor,
    Q: tl.tensor,
    Scales: tl.tensor,
    tile_rows: int,
    x_stride: int,
    order_stride: int,
    factor_stride: int,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    FP8: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """Without `Tiles` there is one expert, and row r is token r."""
    await_predecessor(ARCH)
    if Tiles is None:
        row = tl.program_id(0).to(tl.int64)
        expert, used, token = 0, row >= 0, row
    else:
        expert, row, used = _locate(Tiles, tile_rows)
        token = tl.load(Sources + row, used, 0).to(tl.int64)
    if used:
        column = tl.arange(0, COLUMNS)[None, :]
        inside = column < WIDTH
        if Order is None:
            x = tl.load(X + token * x_stride + column, inside, 0.0).to(tl.float32)
        else:
            source = tl.load(Order + expert * order_stride + column, inside, -1)
            x = tl.load(X + token * x_stride + source, source >= 0, 0.0).to(tl.float32)
        if Factors is not None:
            x *= tl.load(Factors + expert * factor_stride + column, inside, 0.0)
        scale = _store_quantized(x, Static, 0, Q + row * WIDTH + column, inside, FP8, ARCH)
        if Scales is not None:
            tl.store(Scales + row, tl.sum(scale))


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    return 2 * tl.sigmoid(2 * x) - 1


@triton.jit
def _function(x: tl.tensor, NAME: tl.constexpr, ALPHA: tl.constexpr, CAP: tl.constexpr) -> tl.tensor:
    if NAME == "silu":
        y = x * tl.sigmoid(ALPHA * x)
    elif NAME == "gelu":
        y = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    elif NAME == "gelu_tanh":  # (1 + tanh(z)) / 2 is sigmoid(2 z)
        y = x * tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    elif NAME == "relu2":
        y = tl.where(x < 0, 0.0, x * x)
    else:
        y = CAP * _tanh(x / CAP) * tl.sigmoid(x)
    return y


@triton.jit
def _slot(Sources: tl.tensor, Positions: tl.tensor, row: tl.tensor, TOP_K: tl.constexpr) -> tl.tensor:
    """The (token, choice) slot whose position is this row."""
    first = tl.load(Sources + row).to(tl.int64) * TOP_K
    slot = first
    for choice in tl.static_range(1, TOP_K):
        slot = tl.where(tl.load(Positions + first + choice) == row, first + choice, slot)
    return slot


@triton.jit
def _biased(
    Products: tl.tensor,
    Corrections: tl.tensor,
    correction: tl.tensor,
    adapted: tl.tensor,
    Bias: tl.tensor,
    place: tl.tensor,
    inside: tl.tensor,
    weight: float,
) -> tl.tensor:
    x = tl.load(Products, inside, 0.0).to(tl.float32)
    if Corrections is not None:
        x += tl.load(Corrections + correction, adapted, 0.0).to(tl.float32)
    x *= weight
    if Bias is not None:
        x += tl.load(Bias + place, inside, 0.0).to(tl.float32)
    return x


@triton.jit(do_not_specialize=["tile_rows"])
def _activate(
    Products: tl.tensor,
    Tiles: tl.tensor,
    Weights: tl.tensor,
    Bias: tl.tensor,
    Factors: tl.tensor,
    Static: tl.tensor,
    Q: tl.tensor,
    Scales: tl.tensor,
    Experts: tl.tensor,
    Sources: tl.tensor,
    Positions: tl.tensor,
    Corrections: tl.tensor,
    Order: tl.tensor,
    Kept: tl.tensor,
    tile_rows: int,
    static_stride: int,
    TOP_K: tl.constexpr,
    KEPT_WIDTH: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    NAME: tl.constexpr,
    GATED: tl.constexpr,
    ALPHA: tl.constexpr,
    BETA: tl.constexpr,
    LIMIT: tl.constexpr,
    CLAMPS_RESULT: tl.constexpr,
    GATE_CAP: tl.constexpr,
    UP_CAP: tl.constexpr,
    WEIGHT_ON_INPUT: tl.constexpr,
    FP8: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    await_predecessor(ARCH)
    expert, row, used = _locate(Tiles, tile_rows)
    if used:
        column = tl.arange(0, COLUMNS)[None, :]
        inside = column < WIDTH
        stride: tl.constexpr = 2 * WIDTH if GATED else WIDTH
        gates, place = Products + row * stride + column, expert * stride + column
        if WEIGHT_ON_INPUT:
            before, after = tl.load(Weights + row), 1.0
        else:
            before, after = 1.0, tl.load(Weights + row)
        slot, own, adapted = row, column, inside  # where an adapter has this row and these columns
        if Corrections is not None:
            slot = _slot(Sources, Positions, row, TOP_K)
            if Order is not None:
                own = tl.load(Order + expert * WIDTH + column, inside, -1)
                adapted = own >= 0
        correction = slot * (2 * KEPT_WIDTH if GATED else KEPT_WIDTH) + own
        x = _biased(gates, Corrections, correction, adapted, Bias, place, inside, before)
        if LIMIT is not None and not CLAMPS_RESULT:
            x = tl.minimum(x, LIMIT, tl.PropagateNan.ALL)
        x = _function(x, NAME, ALPHA, GATE_CAP)
        if LIMIT is not None and CLAMPS_RESULT:
            x = tl.minimum(x, LIMIT, tl.PropagateNan.ALL)
        if GATED:
            correction += KEPT_WIDTH
            up = _biased(gates + WIDTH, Corrections, correction, adapted, Bias, place + WIDTH, inside, before)
            if LIMIT is not None:
                up = tl.clamp(up, -LIMIT, LIMIT, tl.PropagateNan.ALL)
            if UP_CAP is not None:
                up = UP_CAP * _tanh(up / UP_CAP)
            x *= up + BETA
        if Kept is not None:
            tl.store(Kept + slot * KEPT_WIDTH + own, x.to(Kept.dtype.element_ty), adapted)
        if Factors is not None:
            x *= tl.load(Factors + expert * WIDTH + column, inside, 0.0)
        scale = _store_quantized(
            x, Static, expert * static_stride, Q + row * WIDTH + column, inside, FP8, ARCH
        )
        tl.store(Scales + row, tl.sum(scale) * after)
        if Experts is not None:
            tl.store(Experts + row, expert.to(tl.int32))


def _options(q: Tensor) -> dict[str, int]:
    columns = triton.next_power_of_2(q.shape[-1])
    shape = {"WIDTH": q.shape[-1], "COLUMNS": columns, "FP8": q.is_floating_point()}
    return {**shape, "num_warps": min(max(columns // 512, 1), 16)}


def _programs(schedule: Schedule) -> tuple[int]:
    return ((len(schedule.tiles) - 1) * schedule.tile_rows,)


def _stride(tensor: Tensor | None) -> int:
    """From one expert's row to the next one's, or 0 if they share it."""
    return 0 if tensor is None or len(tensor) == 1 else tensor.stride(0)


def expand(
    x: Tensor,
    inputs: InputMap,
    static_scale: Tensor | None,
    q: Tensor,
    scales: Tensor | None,
    schedule: Schedule | None = None,
) -> None:
    """Fill each row of q from its token in x, through its expert's map; see `reference.mapped`."""
    x = as_rows(x)
    tiles, sources, rows = (
        (schedule.tiles, schedule.sources, schedule.tile_rows) if schedule else (None, None, 1)
    )
    launch(
        _expand,
        _programs(schedule) if schedule else (len(x),),
        *(x, tiles, sources, inputs.order, inputs.factors, static_scale, q.view(torch.int8), scales),
        *(rows, x.stride(0), _stride(inputs.order), _stride(inputs.factors)),
        **_options(q),
    )


def activate(
    products: Tensor,
    variant: Variant,
    static_scales: Tensor | None,
    schedule: Schedule,
    q: Tensor,
    scales: Tensor,
    experts: Tensor | None,
    top_k: int,
) -> Tensor | None:
    """Turn the gate/up products into the down product's q and scales, and note each row's expert.

    Returns the input of the variant's adapter, if it has one.
    """
    a, static = variant.activation, None if static_scales is None else static_scales.view(-1)
    adapter, kept = variant.adapter, variant.adapter_input()
    launch(
        _activate,
        _programs(schedule),
        *(products, schedule.tiles, schedule.row_weights, variant.gate_up_bias, variant.down_factors, static),
        *(q.view(torch.int8), scales, experts, schedule.sources, schedule.positions),
        *(adapter and adapter.gate_up, adapter and adapter.order, kept, schedule.tile_rows, _stride(static)),
        **dict(TOP_K=top_k, KEPT_WIDTH=0 if kept is None else kept.shape[1]),
        **dict(NAME=a.function, GATED=a.gated, ALPHA=a.alpha, BETA=a.beta, LIMIT=a.limit),
        **dict(CLAMPS_RESULT=a.clamps_result, GATE_CAP=a.gate_cap, UP_CAP=a.up_cap),
        WEIGHT_ON_INPUT=variant.weight_on_input,
        **_options(q),
    )
    return kept
