"""Scales and values at the ends of their ranges, against float arithmetic."""

from dataclasses import replace

import pytest
import torch

from tests.support import kernels as k
from vllm_w4a8.kernels import ops, reference
from vllm_w4a8.kernels.moe import Activation, TopK

HIDDEN, WIDTH = 128, 64
each_backend = pytest.mark.parametrize(
    "backend",
    [
        "reference",
        "triton",
        pytest.param("hopper", marks=k.needs_hopper),
        pytest.param("ampere", marks=pytest.mark.gpu),
    ],
)


def run(backend, x, gains):
    """Token i visits expert i, whose gate and up weights are scaled by gains[i]. Also the float result."""
    gate_up, down = k.random_weight(len(x), 2 * WIDTH, HIDDEN), k.random_weight(len(x), HIDDEN, WIDTH)
    gate_up = replace(gate_up, scales=gate_up.scales * torch.tensor(gains, device=k.DEVICE)[:, None, None])
    ids, out = torch.arange(len(x), device=k.DEVICE)[:, None], torch.full_like(x, torch.nan)
    pair = k.prepare(gate_up, k.INT8, backend, True), k.prepare(down, k.INT8, backend)
    ops.moe(k.moe_call(x, pair, TopK(ids, torch.ones_like(ids).float()), out))
    hidden = reference.activate(x.float()[:, None] @ gate_up.dequantize().mT, Activation())
    return out.float(), (hidden @ down.dequantize().mT)[:, 0], hidden


def random(dtype=torch.bfloat16, tokens=3):
    return torch.randn(tokens, HIDDEN, device=k.DEVICE).to(dtype if k.ON_GPU else torch.float32)


@each_backend
def test_dead_experts_give_next_to_nothing(backend):
    out, expected, _ = run(backend, random(), [1e-23, 0.0, 1e-8])
    assert out[:2].abs().max() < 1e-30
    assert k.worst_row_error(out[2:], expected[2:]) < 0.04


@each_backend
def test_an_intermediate_beyond_float16_is_kept(backend):
    out, expected, hidden = run(backend, random(), [500.0] * 3)
    assert hidden.abs().max() > 1e5
    assert k.worst_row_error(out, expected) < 0.04


@each_backend
def test_a_float16_model_scales_its_sums_before_it_rounds_them(backend):
    weight, x = k.random_weight(WIDTH, HIDDEN), random().half()
    q, scale = reference.quantize(x, k.INT8)
    assert reference.dot(q, k.prepare(weight, k.INT8, "reference").values[0]).abs().max() > 65504
    out = ops.linear(q, scale, k.prepare(weight, k.INT8, backend), None, torch.float16)
    assert k.worst_row_error(out.float(), x.float() @ weight.dequantize().T) < 0.02


@each_backend
def test_tokens_far_apart_in_size_keep_their_own_scales(backend):
    sizes = torch.tensor([[0.01], [100.0]], device=k.DEVICE)
    x = random(tokens=2)
    out, expected, _ = run(backend, x * sizes.to(x.dtype), [1.0, 1.0])
    assert k.worst_row_error(out, expected) < 0.04
