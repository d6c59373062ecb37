"""Builds and launches gemm.cu."""

from ...gemm.problem import Gemm
from ...quant_types import FP8, INT8, Element
from ...runtime.device import multiprocessors
from ...runtime.nvrtc import Binary, Target, compile_source
from ...tuning.sm90 import next_prefetch_bytes, prefetch_blocks
from ...tuning.tiles import HopperTile
from ...utils import ceil_div
from ..gemm import Params, Variant, kernel, params_of

# The accumulator's C++ type and register class, the instruction's types, and its trailing operands.
_WGMMA = {INT8: ("int", "r", "s32.s8.s8", ""), FP8: ("float", "f", "f32.e4m3.e4m3", ", 1, 1")}


def _wgmma_header(element: Element, tile_m: int) -> str:
    """A `wgmma` for each M. PTX lists every accumulator register, so C++ templates cannot write these."""
    kind, register, types, signs = _WGMMA[element]
    parameters = "(Acc* d, const u32* a, u64 b, bool adds)"
    lines = [f"using Acc = {kind};", f"template <int M> INLINE void wgmma{parameters};"]
    for m in 8, *range(16, tile_m + 1, 16):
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
    macros = variant.macros(target, tile) | {
        "WARP_GROUPS": tile.warp_groups,
        "GATHER_WARPS": tile.gather_warps,
        "CTAS_PER_SM": tile.ctas_per_sm,
    }
    generated = {"sm90/wgmma.cuh": _wgmma_header(variant.numerics.inputs, tile.m)}
    return compile_source("sm90/gemm.cu", target, Params, macros, generated)


def run(gemm: Gemm, tile: HopperTile) -> None:
    params = params_of(gemm)._replace(prefetch_blocks=prefetch_blocks(gemm), claims=gemm.claims)
    work = params.max_tiles * ceil_div(params.blocks_n, tile.blocks)
    # A cluster reduces its sums once, so it takes one tile. Other thread blocks are persistent.
    resident = max(multiprocessors(gemm.x.device) - gemm.spare_sms, 1) * tile.ctas_per_sm
    blocks = work * tile.split_k if tile.split_k > 1 else min(work, resident)
    if gemm.next_weight is not None and params.weights_read_once:
        values = gemm.next_weight.values
        expert_bytes = values.nbytes // gemm.next_weight.format.experts
        params = params._replace(
            next_values=values,
            next_expert_blocks=expert_bytes // 4096,
            next_prefetch_blocks=min(next_prefetch_bytes(expert_bytes) // blocks, expert_bytes) // 4096,
        )
    kernel(gemm.x.device, build, tile, Variant.of(gemm)).launch(params, blocks=blocks, threads=tile.threads)
