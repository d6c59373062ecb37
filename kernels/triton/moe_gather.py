"""Quantizes each row's token through its expert's `InputMap`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..moe.routing import SortedTokens
from ..runtime.triton_launch import launch
from ..weights import InputMap
from .common import pdl_wait_and_launch_dependents
from .expert_rows import expert_stride, locate, row_grid, row_options, store_quantized
from .norm_quant import as_rows


@triton.jit(do_not_specialize=["tile_m"])
def _gather(
    X: tl.tensor,
    Tiles: tl.tensor,
    Sources: tl.tensor,
    Perm: tl.tensor,
    PreQuantScale: tl.tensor,
    Static: tl.tensor,
    Q: tl.tensor,
    Scales: tl.tensor,
    tile_m: int,
    x_stride: int,
    perm_stride: int,
    scale_stride: int,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    FP8: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """Without `Tiles` there is one expert, and row r is token r."""
    pdl_wait_and_launch_dependents(ARCH)
    if Tiles is None:
        row = tl.program_id(0).to(tl.int64)
        expert, used, token = 0, row >= 0, row
    else:
        expert, row, used = locate(Tiles, tile_m)
        token = tl.load(Sources + row, used, 0).to(tl.int64)
    if used:
        column = tl.arange(0, COLUMNS)[None, :]
        inside = column < WIDTH
        if Perm is None:
            x = tl.load(X + token * x_stride + column, inside, 0.0).to(tl.float32)
        else:
            source = tl.load(Perm + expert * perm_stride + column, inside, -1)
            x = tl.load(X + token * x_stride + source, source >= 0, 0.0).to(tl.float32)
        if PreQuantScale is not None:
            x *= tl.load(PreQuantScale + expert * scale_stride + column, inside, 0.0)
        scale = store_quantized(x, Static, 0, Q + row * WIDTH + column, inside, FP8, ARCH)
        if Scales is not None:
            tl.store(Scales + row, tl.sum(scale))


def gather(
    x: Tensor,
    input_map: InputMap,
    *,
    static_scale: Tensor | None,
    q: Tensor,
    scales: Tensor | None,
    sorted_tokens: SortedTokens | None = None,
) -> None:
    """Fill each row of q from its token in x; see `reference.mapped`."""
    x = as_rows(x)
    launch(
        _gather,
        row_grid(sorted_tokens) if sorted_tokens else (len(x),),
        X=x,
        Tiles=sorted_tokens and sorted_tokens.tiles,
        Sources=sorted_tokens and sorted_tokens.sources,
        Perm=input_map.perm,
        PreQuantScale=input_map.pre_quant_scale,
        Static=static_scale,
        Q=q.view(torch.int8),
        Scales=scales,
        tile_m=sorted_tokens.tile_m if sorted_tokens else 1,
        x_stride=x.stride(0),
        perm_stride=expert_stride(input_map.perm),
        scale_stride=expert_stride(input_map.pre_quant_scale),
        **row_options(q),
    )
