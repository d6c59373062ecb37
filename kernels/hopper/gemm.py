"""Builds and launches gemm.cu."""

import functools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict

import torch
from torch import Tensor

from ..device import multiprocessors
from ..product import Product
from ..tiles import HopperTile
from ..weights import BLOCK_COLUMNS, BLOCK_ROWS, KernelWeight, ceil_div
from .runtime import Kernel, compile_source


def _mma_header(fp8: bool, widest: int) -> str:
    """An `mma` for each width. PTX lists every accumulator register, so C++ templates cannot write these."""
    kind, types, register, signs = (
        ("float", "f32.e4m3.e4m3", "f", ", 1, 1") if fp8 else ("int", "s32.s8.s8", "r", "")
    )
    parameters = "(Sum* d, const u32* a, u64 b, bool adds)"
    lines = [f"using Sum = {kind};", f"template <int WIDTH> INLINE void mma{parameters};"]
    for width in range(16, widest + 1, 16):
        count = width // 2
        sums = ", ".join(f"%{i}" for i in range(count))
        weights = ", ".join(f"%{count + i}" for i in range(4))
        outputs = ", ".join(f'"+{register}"(d[{i}])' for i in range(count))
        lines.append(
            f"template <> INLINE void mma<{width}>{parameters} {{ asm volatile("
            f'"{{ .reg .pred p; setp.ne.u32 p, %{count + 5}, 0; wgmma.mma_async.sync.aligned"'
            f'".m64n{width}k32.{types} {{{sums}}}, {{{weights}}}, %{count + 4}, p{signs}; }}" : {outputs}'
            ' : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(u32(adds))); }'
        )
    return "\n".join(lines)


def number_macros(dtype: torch.dtype, model_dtype: torch.dtype, group_size: int) -> dict[str, int]:
    """What unpack.cuh and rounding.cuh are compiled for."""
    if model_dtype not in (torch.bfloat16, torch.float16):
        raise ValueError(f"the Hopper kernels write bfloat16 or float16, not {model_dtype}")
    return {"FP8": dtype != torch.int8, "BF16": model_dtype == torch.bfloat16, "GROUP": group_size}


def build(
    tile: HopperTile,
    dtype: torch.dtype,
    model_dtype: torch.dtype,
    group_size: int,
    gated: bool,
    quantized: bool,
) -> tuple[bytes, str]:
    """Compile one variant, which serves every shape. This needs no GPU."""
    macros = {key.upper(): value for key, value in asdict(tile).items()} | {
        **number_macros(dtype, model_dtype, group_size),
        "GATED": gated,
        "QUANTIZED": quantized,
        "STAGES": tile.stages(group_size),
        "SHARED_BYTES": tile.shared_bytes(group_size),
    }
    return compile_source("gemm.cu", macros, {"mma.cuh": _mma_header(dtype != torch.int8, tile.tokens)})


@functools.cache
def _kernel(
    device: torch.device,
    tile: HopperTile,
    dtype: torch.dtype,
    model_dtype: torch.dtype,
    group_size: int,
    gated: bool,
    quantized: bool,
) -> Kernel:
    code, _ = build(tile, dtype, model_dtype, group_size, gated, quantized)
    return Kernel(code, "gemm", tile.shared_bytes(group_size))


def _early_blocks(p: Product) -> int:
    """How many blocks of each expert memory can deliver while the tokens are being routed."""
    form = p.weight.format
    if p.sources is None or 5 * len(p.out) < form.experts:
        return 0
    megabytes = 6 if len(p.x) <= 32 else 9 if len(p.x) <= 512 else 14
    return min(megabytes * 2**20, p.weight.values.numel()) // form.experts // 4096


def _from_block(weight: KernelWeight, first: int) -> Sequence[Tensor]:
    """The weight's tensors, from where this block of channels starts in each."""
    if not first:
        return weight.tensors
    row_bytes = BLOCK_COLUMNS // 2, 2 * BLOCK_COLUMNS // weight.format.group_size, 4
    return [
        tensor.view(-1)[first * BLOCK_ROWS * size // tensor.itemsize :]
        for tensor, size in zip(weight.tensors, row_bytes, strict=True)
    ]


def _variant(p: Product) -> tuple[torch.dtype, torch.dtype, int, bool, bool]:
    form = p.weight.format
    return form.dtype, p.model_dtype, form.group_size, form.gated, p.out_scales is not None


def load(p: Product, tiles: Sequence[HopperTile]) -> None:
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda tile: build(tile, *_variant(p)), tiles))
    for tile in tiles:
        _kernel(p.x.device, tile, *_variant(p))


def run(p: Product, tile: HopperTile) -> None:
    form, device = p.weight.format, p.x.device
    kernel = _kernel(device, tile, *_variant(p))
    if p.x.stride(0) % 16 or p.x.data_ptr() % 16:
        raise ValueError("the Hopper kernels need rows of activations that start on 16-byte boundaries")
    blocks, first = ceil_div(p.out.shape[1] * (1 + form.gated), BLOCK_ROWS), p.first_channel // BLOCK_ROWS
    work = p.most_tiles * ceil_div(blocks, tile.blocks)
    pointers = (
        *(p.x, p.sources, p.row_scales, *_from_block(p.weight, first)),
        *(p.bias, p.out_scales, p.out, p.tiles),
    )
    numbers = (
        *(
            len(p.out),
            p.tile_rows,
            p.most_tiles,
            form.columns,
            p.out.shape[1],
            blocks,
            p.x.stride(0),
            p.out.stride(0),
        ),
        *(p.row_scales.numel() > 1, p.out_scales is not None and p.out_scales.numel() > 1, p.band),
        p.tiles is None or p.sources is None,  # the sort directly precedes only the product that gathers
        *(len(p.out) <= form.experts * p.tile_rows, _early_blocks(p), form.experts),
        form.padded_rows // BLOCK_ROWS,
        p.tiles is None or len(p.out) <= 8,  # releases its successor late
    )
    # A cluster joins its sums once, so it takes one piece of work. Other thread blocks stay and take more.
    grid = work * tile.split if tile.split > 1 else min(work, multiprocessors(device) * tile.resident)
    kernel.launch(grid, tile.threads, pointers, numbers)
