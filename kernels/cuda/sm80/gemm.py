"""Builds and launches gemm.cu."""

from ...gemm.problem import Gemm
from ...runtime.device import multiprocessors
from ...runtime.nvrtc import Binary, Target, compile_source
from ...tuning.tiles import AmpereTile
from ...utils import ceil_div
from ..gemm import Params, Variant, kernel, params_of


def build(target: Target, tile: AmpereTile, variant: Variant) -> Binary:
    """This needs no GPU."""
    resident = tile.resident(variant.numerics.scale_words, target.shared_bytes)
    macros = variant.macros(target, tile) | {"WARPS": tile.warps, "CTAS_PER_SM": resident}
    return compile_source("sm80/gemm.cu", target, Params, macros)


def run(gemm: Gemm, tile: AmpereTile) -> None:
    params, device = params_of(gemm), gemm.x.device
    resident = tile.resident(gemm.weight.format.scale_words, Target.of(device).shared_bytes)
    work = params.max_tiles * ceil_div(params.blocks_n, tile.blocks)
    blocks = min(work, max(multiprocessors(device) - gemm.spare_sms, 1) * resident)
    kernel(device, build, tile, Variant.of(gemm)).launch(params, blocks=blocks, threads=tile.threads)
