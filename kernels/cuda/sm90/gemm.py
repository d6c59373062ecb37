"""Builds and launches gemm.cu."""

import functools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch
from torch import Tensor

from ...gemm.problem import Gemm
from ...quant_types import FP8, INT8, Element
from ...runtime.device import multiprocessors
from ...runtime.nvrtc import Binary, Kernel, Target, compile_source
from ...tuning.sm90 import prefetch_blocks
from ...tuning.tiles import HopperTile
from ...utils import ceil_div
from ...weights import BLOCK_K, BLOCK_N, KernelWeight
from ..macros import Numerics

# The accumulator's C++ type and register class, the instruction's types, and its trailing operands.
_WGMMA = {INT8: ("int", "r", "s32.s8.s8", ""), FP8: ("float", "f", "f32.e4m3.e4m3", ", 1, 1")}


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


class Variant(NamedTuple):
    """What the kernel is compiled for, besides its tile. It serves every shape."""

    numerics: Numerics
    quantized: bool  # it writes 8 bits, with a static scale

    @classmethod
    def of(cls, gemm: Gemm) -> "Variant":
        numerics = Numerics.of(gemm.weight.format, gemm.model_dtype, gemm.activation, gemm.bias is not None)
        return cls(numerics, gemm.out_scales is not None)


def _wgmma_header(element: Element, tile_m: int) -> str:
    """A `wgmma` for each M. PTX lists every accumulator register, so C++ templates cannot write these."""
    kind, register, types, signs = _WGMMA[element]
    parameters = "(Acc* d, const u32* a, u64 b, bool adds)"
    lines = [f"using Acc = {kind};", f"template <int M> INLINE void wgmma{parameters};"]
    for m in range(16, tile_m + 1, 16):
        count = m // 2
        sums = ", ".join(f"%{i}" for i in range(count))
        weights = ", ".join(f"%{count + i}" for i in range(4))
        outputs = ", ".join(f'"+{register}"(d[{i}])' for i in range(count))
        lines.append(
            f"template <> INLINE void wgmma<{m}>{parameters} {{ asm volatile("
            f'"{{ .reg .pred p; setp.ne.u32 p, %{count + 5}, 0; wgmma.mma_async.sync.aligned"'
            f'".m64n{m}k32.{types} {{{sums}}}, {{{weights}}}, %{count + 4}, p{signs}; }}" : {outputs}'
            ' : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(u32(adds))); }'
        )
    return "\n".join(lines)


def build(target: Target, tile: HopperTile, variant: Variant) -> Binary:
    """This needs no GPU."""
    numerics = variant.numerics
    macros = numerics.macros() | {
        "QUANTIZED": variant.quantized,
        "TILE_M": tile.m,
        "WARP_GROUPS": tile.warp_groups,
        "FRAGS_N": tile.frags_n,
        "GATHER_WARPS": tile.gather_warps,
        "CTAS_PER_SM": tile.ctas_per_sm,
        "SPLIT_K": tile.split_k,
        "STAGES": tile.stages(numerics.scale_words),
        "SHARED_BYTES": tile.shared_bytes(numerics.scale_words),
    }
    generated = {"sm90/wgmma.cuh": _wgmma_header(numerics.inputs, tile.m)}
    return compile_source("sm90/gemm.cu", target, Params, macros, generated)


@functools.cache
def _kernel(device: torch.device, target: Target, tile: HopperTile, variant: Variant) -> Kernel:
    return Kernel(build(target, tile, variant), "gemm", tile.shared_bytes(variant.numerics.scale_words))


def _from_block(weight: KernelWeight, first: int) -> Sequence[Tensor]:
    """The weight's tensors, from where this block of channels starts in each."""
    if not first:
        return weight.tensors
    row_bytes = BLOCK_K // 2, 2 * weight.format.scale_words, 4
    return [
        tensor.view(-1)[first * BLOCK_N * size // tensor.itemsize :]
        for tensor, size in zip(weight.tensors, row_bytes, strict=True)
    ]


def load(target: Target, gemm: Gemm, tiles: Sequence[HopperTile]) -> None:
    variant = Variant.of(gemm)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda tile: build(target, tile, variant), tiles))
    for tile in tiles:
        _kernel(gemm.x.device, target, tile, variant)


def run(target: Target, gemm: Gemm, tile: HopperTile) -> None:
    form, x, (m, n) = gemm.weight.format, gemm.x, gemm.out.shape
    kernel = _kernel(x.device, target, tile, Variant.of(gemm))
    if x.stride(0) % 16 or x.data_ptr() % 16:
        raise ValueError("the CUDA kernels need rows of activations that start on 16-byte boundaries")
    values, group_scales, channel_scales = _from_block(gemm.weight, gemm.first_n // BLOCK_N)
    params = Params(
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
        prefetch_blocks=prefetch_blocks(gemm),
        experts=form.experts,
        weight_blocks_n=form.padded_n // BLOCK_N,
        launches_dependents_late=gemm.tiles is None or m <= 8,
        bias_stride=0 if gemm.bias is None else gemm.bias.stride(0),
    )
    work = params.max_tiles * ceil_div(params.blocks_n, tile.blocks)
    # A cluster reduces its sums once, so it takes one tile. Other thread blocks are persistent.
    resident = max(multiprocessors(x.device) - gemm.spare_sms, 1) * tile.ctas_per_sm
    blocks = work * tile.split_k if tile.split_k > 1 else min(work, resident)
    kernel.launch(params, blocks=blocks, threads=tile.threads)
