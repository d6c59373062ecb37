"""Weights, inputs and comparisons for the kernel tests, which run on the GPU or in Triton's interpreter."""

import os

import pytest
import torch

from vllm_w4a8.kernels import ops, reference
from vllm_w4a8.kernels.device import capability
from vllm_w4a8.kernels.tiles import HOPPER_TILES, TRITON_TILES, HopperTile
from vllm_w4a8.kernels.weights import Int4Weight, ceil_div, pack_nibbles

ON_GPU = not os.environ.get("TRITON_INTERPRET")
DEVICE = torch.device("cuda:0" if ON_GPU else "cpu")
INT8, FP8 = torch.int8, torch.float8_e4m3fn
MODEL = torch.bfloat16 if ON_GPU else torch.float16  # the interpreter rounds to bfloat16 wrongly

needs_hopper = pytest.mark.skipif(capability(DEVICE) != 90, reason="needs a Hopper GPU")
needs_fp8 = pytest.mark.skipif(0 < capability(DEVICE) < 89, reason="this GPU has no FP8")
each_dtype = pytest.mark.parametrize("dtype", [INT8, pytest.param(FP8, marks=needs_fp8)], ids=["int8", "fp8"])
each_backend = pytest.mark.parametrize("backend", ["triton", pytest.param("hopper", marks=needs_hopper)])
each_triton_tile = pytest.mark.parametrize("tile", TRITON_TILES, ids=str)
each_tile = pytest.mark.parametrize(
    "tile", [*TRITON_TILES, *(pytest.param(tile, marks=needs_hopper) for tile in HOPPER_TILES)], ids=str
)


def backend_of(tile):
    return "hopper" if isinstance(tile, HopperTile) else "triton"


def random(*shape):
    return torch.randn(shape, device=DEVICE).to(MODEL)


def random_weight(*shape, group=128, zeros=True, uneven=False):
    """Scales of both signs, sized so that unit inputs give unit outputs. Uneven ones cannot be folded."""
    *rows, columns = shape
    groups = (*rows, ceil_div(columns, group))
    signs = torch.randint(2, groups, device=DEVICE) * 2 - 1
    scales = (torch.rand(groups, device=DEVICE) + 1) * signs / (8 * columns**0.5)
    if uneven:
        scales[..., 1:] /= 300
    codes = pack_nibbles(torch.randint(16, shape, dtype=torch.uint8, device=DEVICE))
    points = torch.randint(16, groups, dtype=torch.uint8, device=DEVICE) if zeros else None
    return Int4Weight(codes, scales.bfloat16(), points, group, columns)


def prepare(weight, dtype, backend, gated=False):
    prepared = ops.prepare(weight, dtype, gated, "auto" if backend == "hopper" else backend)
    assert prepared.format.backend == backend
    return prepared


def random_rows(tokens, columns, dtype):
    """Quantized rows of different sizes, and their scales."""
    sizes = torch.rand(tokens, 1, device=DEVICE) + 0.5
    return reference.quantize(torch.randn(tokens, columns, device=DEVICE) * sizes, dtype)


def worst_row_error(actual, expected):
    """The largest error of any row, relative to that row. NaN in either makes it NaN."""
    assert actual.shape == expected.shape and actual.dtype == expected.dtype
    actual, expected = actual.double(), expected.double()
    return ((actual - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-200)).max().item()
