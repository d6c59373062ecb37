"""Every kernel compiles, for cards that need not be present."""

import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

from tests.support import kernels as k
from vllm_w4a8.kernels import backends
from vllm_w4a8.kernels.cuda import moe_decode
from vllm_w4a8.kernels.cuda import routing as cuda_routing
from vllm_w4a8.kernels.cuda.macros import Numerics, RouterKind
from vllm_w4a8.kernels.cuda.sm90 import gemm as sm90_gemm
from vllm_w4a8.kernels.runtime.nvrtc import compile_source


@pytest.mark.parametrize("arch", [80, 90, *(pytest.param(n, marks=pytest.mark.slow) for n in (89, 100, 120))])
def test_triton(arch):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.support.offline", str(arch)]
    done = subprocess.run(
        command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
    names = done.stdout.split()
    assert {"_quantize_rows", "_norm_and_route", "_sort", "_combine", "_gather", "_activate"} <= set(names)
    assert names.count("_gemm") > 2 * len(k.TRITON_TILES)


def numerics(dtype, group, activation=None, biased=False):
    return Numerics.of(
        k.weight_format(1, 64, 256, "hopper", dtype, group), torch.bfloat16, activation, biased
    )


GEMMS = {"int8-down": numerics(k.INT8, 128), "fp8-gate-up": numerics(k.FP8, 128, k.SILU)}
FP4_GEMMS = {
    f"{group}-{dtype}-{step}": numerics(dtype, group, activation, biased=group == "mxfp4")
    for group, first in (("mxfp4", k.OAI), ("nvfp4", k.RELU2))
    for dtype in (k.INT8, k.FP8)
    for step, activation in (("gate-up", first), ("down", None))
}


def gemm_cases():
    """Of FP4's, every run compiles the tile that has the fewest registers to spare."""
    for tile in k.HOPPER_TILES:
        for name, kind in (GEMMS | FP4_GEMMS).items():
            always = name in GEMMS or (tile == k.HOPPER_TILES[5] and kind.activation)
            yield pytest.param(tile, kind, id=f"{name}-{tile}", marks=() if always else pytest.mark.slow)


@pytest.mark.parametrize(("tile", "kind"), list(gemm_cases()))
def test_hopper_gemm(tile, kind):
    """ptxas only warns when it makes the asynchronous MMAs wait for each other, or spills registers."""
    code, warnings = sm90_gemm.build(backends.HOPPER.target, tile, sm90_gemm.Variant(kind, quantized=False))
    assert code.startswith(b"\x7fELF") and not warnings


@pytest.mark.parametrize(
    "kind",
    [*GEMMS.values(), numerics(k.INT8, 32, k.SILU), numerics(k.FP8, 32), *FP4_GEMMS.values()],
    ids=[*GEMMS, "int8-gate-up", "fp8-down", *FP4_GEMMS],
)
def test_hopper_decode_kernels(kind):
    form, variant = (
        k.weight_format(256, 1024, 2048, "hopper"),
        moe_decode.Variant(kind, 8, RouterKind(torch.bfloat16, 8)),
    )
    code, warnings = moe_decode.build(backends.HOPPER.target, form, variant)
    assert code.startswith(b"\x7fELF") and not warnings


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_hopper_routing(dtype):
    code, warnings = cuda_routing.build(backends.HOPPER.target, RouterKind(dtype, 8))
    assert code.startswith(b"\x7fELF") and not warnings


def test_a_launcher_whose_params_differ_from_the_kernels_does_not_compile():
    fields = list(cuda_routing.Params.__annotations__.items())
    swapped = NamedTuple("Params", [*fields[:-2], fields[-1], fields[-2]])
    macros = RouterKind(torch.float32, 1).macros() | {"FUSED_SLOTS": 32}
    with pytest.raises(RuntimeError, match='failed with "Params::after_top_k differs'):
        compile_source("routing.cu", backends.HOPPER.target, swapped, macros)
