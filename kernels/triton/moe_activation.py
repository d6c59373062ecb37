"""An `Epilogue` between the experts' GEMMs: bias, adapter, activation and quantizing, in one pass."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..moe import MoECall
from ..moe.routing import SortedTokens
from ..runtime.triton_launch import launch
from .activation import activate, activation_options, up_factor
from .common import pdl_wait_and_launch_dependents
from .expert_rows import expert_stride, locate, row_grid, row_options, store_quantized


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
    GateUp: tl.tensor,
    Corrections: tl.tensor,
    correction: tl.tensor,
    adapted: tl.tensor,
    Bias: tl.tensor,
    place: tl.tensor,
    inside: tl.tensor,
    weight: float,
) -> tl.tensor:
    x = tl.load(GateUp, inside, 0.0).to(tl.float32)
    if Corrections is not None:
        x += tl.load(Corrections + correction, adapted, 0.0).to(tl.float32)
    x *= weight
    if Bias is not None:
        x += tl.load(Bias + place, inside, 0.0).to(tl.float32)
    return x


@triton.jit(do_not_specialize=["tile_m"])
def _activate(
    GateUp: tl.tensor,
    Tiles: tl.tensor,
    Weights: tl.tensor,
    Bias: tl.tensor,
    PreQuantScale: tl.tensor,
    Static: tl.tensor,
    Q: tl.tensor,
    Scales: tl.tensor,
    Sources: tl.tensor,
    Positions: tl.tensor,
    Corrections: tl.tensor,
    Perm: tl.tensor,
    AdapterInput: tl.tensor,
    tile_m: int,
    static_stride: int,
    TOP_K: tl.constexpr,
    ADAPTER_WIDTH: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    FUNCTION: tl.constexpr,
    GATED: tl.constexpr,
    ALPHA: tl.constexpr,
    BETA: tl.constexpr,
    LIMIT: tl.constexpr,
    CLAMPS_RESULT: tl.constexpr,
    GATE_CAP: tl.constexpr,
    UP_CAP: tl.constexpr,
    WEIGHT_ON_INPUT: tl.constexpr,
    WEIGHS_TERMS: tl.constexpr,
    FP8: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    pdl_wait_and_launch_dependents(ARCH)
    expert, row, used = locate(Tiles, tile_m)
    if used:
        column = tl.arange(0, COLUMNS)[None, :]
        inside = column < WIDTH
        stride: tl.constexpr = 2 * WIDTH if GATED else WIDTH
        gates, place = GateUp + row * stride + column, expert * stride + column
        if WEIGHT_ON_INPUT:
            before, after = tl.load(Weights + row), 1.0
        elif WEIGHS_TERMS:
            before, after = 1.0, 1.0
        else:
            before, after = 1.0, tl.load(Weights + row)
        slot, own, adapted = row, column, inside  # where an adapter has this row and these columns
        if Corrections is not None:
            slot = _slot(Sources, Positions, row, TOP_K)
            if Perm is not None:
                own = tl.load(Perm + expert * WIDTH + column, inside, -1)
                adapted = own >= 0
        correction = slot * (2 * ADAPTER_WIDTH if GATED else ADAPTER_WIDTH) + own
        x = _biased(gates, Corrections, correction, adapted, Bias, place, inside, before)
        x = activate(x, FUNCTION, ALPHA, LIMIT, CLAMPS_RESULT, GATE_CAP)
        if GATED:
            correction += ADAPTER_WIDTH
            up = _biased(gates + WIDTH, Corrections, correction, adapted, Bias, place + WIDTH, inside, before)
            x *= up_factor(up, BETA, LIMIT, UP_CAP)
        if AdapterInput is not None:
            tl.store(AdapterInput + slot * ADAPTER_WIDTH + own, x.to(AdapterInput.dtype.element_ty), adapted)
        if PreQuantScale is not None:
            x *= tl.load(PreQuantScale + expert * WIDTH + column, inside, 0.0)
        scale = store_quantized(
            x, Static, expert * static_stride, Q + row * WIDTH + column, inside, FP8, ARCH
        )
        tl.store(Scales + row, tl.sum(scale) * after)


def run_epilogue(
    gate_up: Tensor, call: MoECall, sorted_tokens: SortedTokens, *, q: Tensor, scales: Tensor
) -> Tensor | None:
    """Turn the gate/up GEMM's output into the down GEMM's q and scales.

    Returns the input of the epilogue's adapter, if it has one.
    """
    epilogue, static = (
        call.epilogue,
        None if call.down_input_scale is None else call.down_input_scale.view(-1),
    )
    assert epilogue is not None
    adapter, adapter_input = epilogue.adapter, epilogue.adapter_input(call.activation)
    launch(
        _activate,
        row_grid(sorted_tokens),
        GateUp=gate_up,
        Tiles=sorted_tokens.tiles,
        Weights=sorted_tokens.row_weights,
        Bias=call.gate_up_bias,
        PreQuantScale=epilogue.down_pre_quant_scale,
        Static=static,
        Q=q.view(torch.int8),
        Scales=scales,
        Sources=sorted_tokens.sources,
        Positions=sorted_tokens.positions,
        Corrections=adapter and adapter.gate_up,
        Perm=adapter and adapter.perm,
        AdapterInput=adapter_input,
        tile_m=sorted_tokens.tile_m,
        static_stride=expert_stride(static),
        TOP_K=call.routing.shape[1],
        ADAPTER_WIDTH=0 if adapter_input is None else adapter_input.shape[1],
        GATED=call.activation.gated,
        WEIGHT_ON_INPUT=epilogue.weight_on_input,
        WEIGHS_TERMS=call.weighs_terms,
        **activation_options(call.activation),
        **row_options(q),
    )
    return adapter_input
