"""Every kernel compiles, for cards that need not be present."""

import os
import re
import subprocess
import sys
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

from tests.support import kernels as k
from tests.support.offline import disassemble
from vllm_w4a8.kernels.cuda import gemv, moe_decode
from vllm_w4a8.kernels.cuda import routing as cuda_routing
from vllm_w4a8.kernels.cuda.gemm import Variant
from vllm_w4a8.kernels.cuda.macros import Numerics, RouterKind
from vllm_w4a8.kernels.cuda.sm80 import gemm as sm80_gemm
from vllm_w4a8.kernels.cuda.sm90 import gemm as sm90_gemm
from vllm_w4a8.kernels.moe import Scoring, SharedFormat
from vllm_w4a8.kernels.runtime.nvrtc import Target, compile_source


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
    f"{group}-{name}-{step}": numerics(dtype, group, activation, biased=group == "mxfp4")
    for group, first in (("mxfp4", k.OAI), ("nvfp4", k.RELU2))
    for name, dtype in (("int8", k.INT8), ("fp8", k.FP8))
    for step, activation in (("gate-up", first), ("down", None))
}


KINDS = GEMMS | FP4_GEMMS | {"int8-gate-up": numerics(k.INT8, 32, k.SILU), "fp8-down": numerics(k.FP8, 32)}
KINDS |= {"int8-64-gate-up": numerics(k.INT8, 64, k.SILU), "int8-64-down": numerics(k.INT8, 64)}
DEEPSEEK = RouterKind(torch.float32, 256, Scoring("sigmoid", 8, 4, 2.5), torch.float32)
HOPPER = Target.for_card(90)


def cases(*axes, always):
    """Cards come first. Those before 8.9 have no FP8."""
    for case in product(*axes):
        if case[0] >= 89 or "fp8" not in case[-1]:
            yield pytest.param(*case, marks=() if always(*case) else pytest.mark.slow)


def assert_clean(binary):
    """ptxas only warns when it spills registers, or makes the asynchronous MMAs wait for each other."""
    assert binary.cubin.startswith(b"\x7fELF") and not binary.warnings
    if int(re.search(r"\d+", binary.target.architecture)[0]) >= 90:
        traps = re.search(r"LDGSTS.*\+UR\d+.*desc\[", disassemble(binary.cubin))
        assert not traps, "see `cp_async_16_once`"


def hopper_always(card, tile, name):
    """Of FP4's, every run compiles the tile that has the fewest registers to spare."""
    return name in GEMMS or (tile == k.HOPPER_TILES[5] and name in FP4_GEMMS and "gate-up" in name)


@pytest.mark.parametrize(
    ("card", "tile", "name"),
    list(cases([90], k.HOPPER_TILES, GEMMS | FP4_GEMMS, always=hopper_always)),
    ids=str,
)
def test_hopper_gemm(card, tile, name):
    assert_clean(sm90_gemm.build(Target.for_card(card), tile, Variant(KINDS[name], quantized=False)))


def ampere_always(card, tile, name):
    """The tile that has the fewest registers to spare. The interpreter's tests compile others, for 8.9."""
    return tile == k.AMPERE_TILES[-1] and name == "int8-gate-up"


@pytest.mark.parametrize(
    ("card", "tile", "name"),
    list(cases([80, 86, 89, 90, 120], k.AMPERE_TILES, KINDS, always=ampere_always)),
    ids=str,
)
def test_ampere_gemm(card, tile, name):
    if card == 90 and "fp8" in name:
        pytest.skip("Hopper converts FP8 for this instruction, and spills")
    target = Target.for_card(80, real=90) if card == 90 else Target.for_card(card)
    binary = sm80_gemm.build(target, tile, Variant(KINDS[name], quantized=False))
    assert_clean(binary)
    # A step has two units of two MMAs for each fragment and eight tokens, at every height.
    wanted = sum(4 * tile.frags_n * m // 8 for m in range(16, tile.m + 1, 16))
    assert len(re.findall(r"[IQ]MMA\.16832", disassemble(binary.cubin))) == wanted


def decode_always(card, name):
    return card == 90 or (card, name) in {(80, "int8-down"), (86, "int8-gate-up"), (120, "fp8-gate-up")}


@pytest.mark.parametrize(("card", "name"), list(cases([80, 86, 89, 90, 120], KINDS, always=decode_always)))
def test_decode_kernels(card, name):
    form = replace(k.weight_format(256, 1024, 2048, "hopper"), weight=KINDS[name].weight)
    router = DEEPSEEK if name in GEMMS else RouterKind(torch.bfloat16, 256)
    assert_clean(moe_decode.build(Target.for_card(card), form, moe_decode.Variant(KINDS[name], 8, router)))


def shared_always(card, sizes, bits, name):
    return card == 90 and sizes == (4096, 1408) and name in ("int8-gate-up", "int8-down")


@pytest.mark.parametrize(
    ("card", "sizes", "bits", "name"),
    list(
        cases(
            [80, 90, 120],
            [(2048, 512), (4096, 1408), (7168, 352)],
            [8, 16],
            [name for name in KINDS if "mxfp4" not in name],
            always=shared_always,
        )
    ),
    ids=str,
)
def test_decode_kernels_with_a_shared_expert(card, sizes, bits, name):
    hidden, width = sizes
    form = k.weight_format(256, *(sizes if "down" in name else (2 * width, hidden)), "hopper")
    form = replace(form, weight=KINDS[name].weight)
    variant = moe_decode.Variant(KINDS[name], 8, DEEPSEEK, SharedFormat(width, bits), 2.5)
    assert_clean(moe_decode.build(Target.for_card(card), form, variant))


@pytest.mark.parametrize("card", [80, 90, *(pytest.param(n, marks=pytest.mark.slow) for n in (86, 89, 120))])
@pytest.mark.parametrize("router", [RouterKind(torch.bfloat16, 256), DEEPSEEK], ids=["softmax", "deepseek"])
def test_routing(card, router):
    assert_clean(cuda_routing.build(Target.for_card(card), router))


@pytest.mark.parametrize("card", [80, 90, *(pytest.param(n, marks=pytest.mark.slow) for n in (86, 89))])
@pytest.mark.parametrize(("height", "columns", "bits"), [(1, 12288, 8), (8, 2880, 8), (4, 2880, 16)])
def test_gemv(card, height, columns, bits):
    assert_clean(gemv.build(Target.for_card(card), height, gemv.Variant(columns, bits, torch.bfloat16)))


def test_an_older_generations_code_for_hopper_has_only_its_instructions():
    def instructions(target):
        variant = Variant(KINDS["int8-down"], quantized=False)
        binary = sm80_gemm.build(target, k.AMPERE_TILES[0], variant)
        return set(re.findall("griddepcontrol|stmatrix|movmatrix|sm_90", binary.ptx))

    assert instructions(Target.for_card(86, real=90)) == {"movmatrix", "sm_90"}
    assert instructions(HOPPER) == {"griddepcontrol", "stmatrix", "sm_90"}


def test_a_launcher_whose_params_differ_from_the_kernels_does_not_compile():
    fields = list(cuda_routing.Params.__annotations__.items())
    swapped = NamedTuple("Params", [*fields[:-2], fields[-1], fields[-2]])
    macros = RouterKind(torch.float32, 1).macros() | {"FUSED_SLOTS": 32}
    with pytest.raises(RuntimeError, match='failed with "Params::follows_own differs'):
        compile_source("routing.cu", HOPPER, swapped, macros)
