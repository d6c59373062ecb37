"""What the launchers of every generation's GEMM share; see common/gemm_work.cuh."""

import functools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..gemm.problem import Gemm
from ..runtime.nvrtc import Binary, Kernel, Target
from ..tuning.tiles import CudaTile
from ..utils import ceil_div
from ..weights import BLOCK_K, BLOCK_N, KernelWeight
from .macros import Numerics


class Params(NamedTuple):
    x: Tensor
    sources: Tensor | None
    row_scales: Tensor
    values: Tensor
    group_scales: Tensor
    channel_scales: Tensor
    bias: Tensor | None
    out_scales: Tensor | None
    out: Tensor
    tiles: Tensor | None
    claims: Tensor | None
    next_values: Tensor | None
    m: int
    tile_m: int
    max_tiles: int
    k: int
    n: int
    blocks_n: int
    x_stride: int
    out_stride: int
    row_scale_stride: int
    out_scale_stride: int
    group_m: int
    tiles_are_settled: bool
    weights_read_once: bool
    prefetch_blocks: int
    experts: int
    weight_blocks_n: int
    launches_dependents_late: bool
    bias_stride: int
    next_expert_blocks: int
    next_prefetch_blocks: int


class Variant(NamedTuple):
    """What the kernel is compiled for, besides its tile. It serves every shape."""

    numerics: Numerics
    quantized: bool  # it writes 8 bits, with a static scale

    @classmethod
    def of(cls, gemm: Gemm) -> "Variant":
        numerics = Numerics.of(gemm.weight.format, gemm.model_dtype, gemm.activation, gemm.bias is not None)
        return cls(numerics, gemm.out_scales is not None)

    def macros(self, target: Target, tile: CudaTile) -> dict[str, float]:
        room = self.numerics.scale_words, target.shared_bytes
        return self.numerics.macros() | {
            "QUANTIZED": self.quantized,
            "TILE_M": tile.m,
            "FRAGS_N": tile.frags_n,
            "SPLIT_K": tile.split_k,
            "STAGES": tile.stages(*room),
            "SHARED_BYTES": tile.shared_bytes(*room),
        }


Build = Callable[[Target, Any, Variant], Binary]  # of one generation, for its type of tile


@functools.cache
def kernel(device: torch.device, build: Build, tile: CudaTile, variant: Variant) -> Kernel:
    target = Target.of(device)
    shared_bytes = tile.shared_bytes(variant.numerics.scale_words, target.shared_bytes)
    return Kernel(build(target, tile, variant), "gemm", shared_bytes)


def load(build: Build, gemm: Gemm, tiles: Sequence[CudaTile]) -> None:
    target, variant = Target.of(gemm.x.device), Variant.of(gemm)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda tile: build(target, tile, variant), tiles))
    for tile in tiles:
        kernel(gemm.x.device, build, tile, variant)


def _from_block(weight: KernelWeight, first: int) -> Sequence[Tensor]:
    """The weight's tensors, from where this block of channels starts in each."""
    if not first:
        return weight.tensors
    row_bytes = BLOCK_K // 2, 2 * weight.format.scale_words, 4
    return [
        tensor.view(-1)[first * BLOCK_N * size // tensor.itemsize :]
        for tensor, size in zip(weight.tensors, row_bytes, strict=True)
    ]


def params_of(gemm: Gemm) -> Params:
    form, x, (m, n) = gemm.weight.format, gemm.x, gemm.out.shape
    if x.stride(0) % 16 or x.data_ptr() % 16:
        raise ValueError("the CUDA kernels need rows of activations that start on 16-byte boundaries")
    values, group_scales, channel_scales = _from_block(gemm.weight, gemm.first_n // BLOCK_N)
    return Params(
        x=x,
        sources=gemm.sources,
        row_scales=gemm.row_scales,
        values=values,
        group_scales=group_scales,
        channel_scales=channel_scales,
        bias=gemm.bias,
        out_scales=gemm.out_scales,
        out=gemm.out,
        tiles=gemm.tiles,
        claims=None,
        next_values=None,
        m=m,
        tile_m=gemm.tile_m,
        max_tiles=gemm.max_tiles,
        k=form.k,
        n=n,
        blocks_n=ceil_div(n * (1 + form.gated), BLOCK_N),
        x_stride=x.stride(0),
        out_stride=gemm.out.stride(0),
        row_scale_stride=gemm.row_scales.numel() > 1,
        out_scale_stride=gemm.out_scales is not None and gemm.out_scales.numel() > 1,
        group_m=gemm.group_m,
        # The sort directly precedes only the GEMM that gathers.
        tiles_are_settled=gemm.tiles is None or gemm.sources is None,
        weights_read_once=m <= form.experts * gemm.tile_m,
        prefetch_blocks=0,
        experts=form.experts,
        weight_blocks_n=form.padded_n // BLOCK_N,
        launches_dependents_late=gemm.tiles is None or m <= 8,
        bias_stride=0 if gemm.bias is None else gemm.bias.stride(0),
        next_expert_blocks=0,
        next_prefetch_blocks=0,
    )
