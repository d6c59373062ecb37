"""Every kernel compiles, for cards that need not be present."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.support import kernels as k
from vllm_w4a8.kernels.hopper import direct, gemm, route
from vllm_w4a8.kernels.tiles import HOPPER_TILES, TRITON_TILES
from vllm_w4a8.kernels.weights import WeightFormat


@pytest.mark.parametrize("arch", [80, 90, *(pytest.param(n, marks=pytest.mark.slow) for n in (89, 100, 120))])
def test_triton(arch):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.support.offline", str(arch)]
    done = subprocess.run(
        command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
    names = done.stdout.split()
    assert {"_quantize_rows", "_norm_and_route", "_sort", "_combine", "_expand", "_activate"} <= set(names)
    assert names.count("_gemm") > 2 * len(TRITON_TILES)


@pytest.mark.parametrize("tile", HOPPER_TILES, ids=str)
@pytest.mark.parametrize(
    ("dtype", "gated"), [(k.INT8, False), (k.FP8, True)], ids=["int8-down", "fp8-gate-up"]
)
def test_hopper_product(tile, dtype, gated):
    """ptxas only warns when it makes the asynchronous MMAs wait for each other, or spills registers."""
    code, warnings = gemm.build(tile, dtype, torch.bfloat16, 128, gated, False)
    assert code.startswith(b"\x7fELF") and not warnings


@pytest.mark.parametrize(("dtype", "group"), [(k.INT8, 32), (k.FP8, 128)], ids=["int8", "fp8"])
@pytest.mark.parametrize("gated", [True, False])
def test_hopper_kernels_for_a_few_tokens(dtype, group, gated):
    form = WeightFormat(256, 1024, 2048, group, dtype, gated, "hopper", False, 0.0)
    code, warnings = direct.build(form, 8, torch.bfloat16, (torch.bfloat16, 8))
    assert code.startswith(b"\x7fELF") and not warnings


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_hopper_routing(dtype):
    code, warnings = route.build(dtype, 8)
    assert code.startswith(b"\x7fELF") and not warnings
