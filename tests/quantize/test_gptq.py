"""The solver, its grids and its statistics."""

import subprocess
import sys

import pytest
import torch

from tests.support.kernels import DEVICE
from vllm_w4a8.kernels.quant_types import INT8
from vllm_w4a8.kernels.triton import gptq as kernel
from vllm_w4a8.kernels.weights import fold, pack_nibbles
from vllm_w4a8.quantize import gptq, routed
from vllm_w4a8.quantize.grids import Int4, NvFp4, ShiftedInt4
from vllm_w4a8.quantize.moments import Moments

INT4 = Int4(32, torch.bfloat16)
each_grid = pytest.mark.parametrize(
    "grid", [INT4, ShiftedInt4(32, torch.bfloat16), NvFp4()], ids=["int4", "shifted", "nvfp4"]
)


def problem(matrices, rows, size):
    """Weights, and the Hessians of correlated inputs of unequal sizes."""
    torch.manual_seed(0)
    x = torch.randn(matrices, 4 * size, size // 4) @ torch.randn(size // 4, size) * (torch.rand(size) + 0.2)
    hessian = x.mT @ x / x.square().sum(1).mean() + 0.02 * torch.eye(size)
    return torch.randn(matrices, rows, size) / 20, hessian


def loss(weight, rounded, hessian):
    return ((weight - rounded) @ hessian * (weight - rounded)).sum((1, 2))


def textbook(weight, hessian, scales, shifts, grid):
    """Optimal brain surgeon, a column at a time, with an explicit inverse."""
    weight, inverse, steps = weight.double(), hessian.double().inverse(), torch.empty_like(weight)
    for k in hessian.diagonal().argsort(descending=True).tolist():
        scale, shift = scales[:, k // grid.group_size], shifts[:, k // grid.group_size]
        steps[:, k] = grid.nearest(weight[:, k] / scale - shift)
        weight -= torch.outer(weight[:, k] - (steps[:, k] + shift) * scale, inverse[k] / inverse[k, k])
        inverse -= torch.outer(inverse[k], inverse[k] / inverse[k, k])
    return steps


@each_grid
def test_it_is_gptq(grid):
    weight, hessian = problem(3, 40, 80)  # a partial block, and for INT4 a partial group
    solution = gptq.solve(weight, hessian, grid, sweeps=0)
    scales, shifts = solution.scales.values(), solution.scales.shifts
    for e in range(3):
        expected = textbook(
            weight[e], hessian[e], scales[e], 0 * scales[e] if shifts is None else shifts[e], grid
        )
        assert (solution.steps[e] == expected).all(1).float().mean() >= 0.95  # a tie may tip a row
    nearest = gptq.solve(weight, torch.eye(80).repeat(3, 1, 1), grid)
    assert (loss(weight, solution.weight, hessian) < 0.5 * loss(weight, nearest.weight, hessian)).all()


@each_grid
@pytest.mark.parametrize("first, count", [(0, 32), (32, 13)])
def test_the_kernel_matches_pytorch(grid, first, count):
    torch.manual_seed(0)
    errors, feedback = torch.randn(2, 45, 150), torch.randn(2, 45, 45) / 8
    targets, scales = torch.randn(2, count, 150), (torch.rand(2, count, 150) + 0.5) / 4
    scales[..., ::2] *= -1
    on_device = [tensor.to(DEVICE, copy=True) for tensor in (targets, errors, scales, feedback)]
    kernel.round_columns(*on_device, first, grid.element)
    gptq.round_columns(targets, errors, scales, feedback, first, grid)
    same = (on_device[0].cpu() == targets).all(1)
    assert same.float().mean() > 0.99 and len(targets.unique()) >= 15
    torch.testing.assert_close(on_device[1].cpu().mT[same], errors.mT[same])


@pytest.mark.gpu
@each_grid
def test_a_gpu_solves_as_the_cpu_does_without_waiting(grid):
    weight, hessian = problem(4, 200, 528)
    on_gpu = weight.cuda(), hessian.cuda()
    first = gptq.solve(*on_gpu, grid)
    torch.cuda.set_sync_debug_mode("error")
    try:
        second = gptq.solve(*on_gpu, grid)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(first.steps, second.steps)
    expected = loss(weight, gptq.solve(weight, hessian, grid).weight, hessian)
    torch.testing.assert_close(loss(weight, second.weight.cpu(), hessian), expected, rtol=0.03, atol=0)


_COMPILE = """
import torch
from triton.runtime import driver
from tests.support.offline import compile_only
from vllm_w4a8.kernels.quant_types import FP4, INT4
from vllm_w4a8.kernels.triton.gptq import _round_columns, round_columns
compiled = compile_only(80)
for arch in (80, 90, 120):
    driver.active.arch = arch
    _round_columns.device_caches.clear()
    for element in (INT4, FP4):
        round_columns(*(torch.zeros(2, 32, 32) for _ in range(4)), 0, element)
print(*(kernel.metadata.target.arch for kernel in compiled if kernel.asm["cubin"]))
"""


def test_the_kernel_compiles_for_gpus(monkeypatch, pytestconfig):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    done = subprocess.run(
        [sys.executable, "-c", _COMPILE], cwd=pytestconfig.rootpath, capture_output=True, text=True
    )
    assert done.stdout.split() == ["80", "80", "90", "90", "120", "120"], done.stderr


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kind", [Int4, ShiftedInt4])
def test_stored_scales_fold_exactly_in_any_shard(dtype, kind):
    weight, hessian = problem(1, 64, 256)
    weight *= torch.logspace(-6, 1, 64)[:, None] * torch.rand(64, 8).add(0.05).repeat_interleave(32, 1)
    weight[0, 0], weight[0, 1, :32] = 0, 0
    weight[0, 40].abs_(), weight[0, 41].abs_().neg_()
    solution = gptq.solve(weight, hessian, grid := kind(32, dtype))
    scales = grid.store(solution.steps, solution.scales)["weight_scale"]
    assert scales.dtype == dtype and (scales < 0).any() == (kind is Int4) and (scales != 0).all()
    zeros = (8 - (0 * scales if kind is Int4 else solution.scales.shifts)).to(torch.uint8)
    for first, last in (0, 256), (0, 128), (128, 192):
        codes = pack_nibbles(solution.steps[..., first:last] + 8)
        own = slice(first // 32, last // 32)
        groups = fold.Groups.cut(codes, scales[..., own], zeros[..., own], last - first, 32, 32)
        multipliers, channel_scales = fold.fold(groups)
        served = fold.folded_values(groups.steps(), multipliers, INT8).flatten(-2)
        served = served[..., : last - first] * channel_scales[..., None]
        torch.testing.assert_close(served, solution.weight[..., first:last], rtol=1e-6, atol=0)


@each_grid
def test_sweeps_lower_every_row_s_cost(grid):
    weight, hessian = problem(2, 40, 80)
    errors = (weight - gptq.solve(weight, hessian, grid, sweeps).weight for sweeps in range(3))
    none, one, two = ((error @ hessian * error).sum(-1) for error in errors)
    assert (two <= 1.0001 * one).all() and (one <= 1.0001 * none).all() and one.sum() < 0.99 * none.sum()


def test_zero_points_lower_the_error():
    weight, hessian = problem(2, 64, 256)
    grids = Int4(64, torch.bfloat16), ShiftedInt4(64, torch.bfloat16)
    symmetric, shifted = (loss(weight, gptq.solve(weight, hessian, grid).weight, hessian) for grid in grids)
    assert (shifted < 0.97 * symmetric).all()


def test_a_failed_factorization_rounds_that_matrix_to_nearest():
    weight, hessian = problem(3, 16, 64)
    sound = gptq.solve(weight, hessian, INT4)
    nearest = gptq.solve(weight, torch.eye(64).repeat(3, 1, 1), INT4)
    hessian[0, 5, 5], hessian[2] = -1, torch.nan
    solution = gptq.solve(weight, hessian, INT4)
    assert solution.failed.tolist() == [True, False, True]
    assert torch.equal(solution.weight[1], sound.weight[1])
    assert torch.equal(solution.weight[::2], nearest.weight[::2])


def test_each_expert_gets_the_moments_of_its_own_tokens():
    torch.manual_seed(0)
    loads = [1, 0, 1500, 20, 279]
    ids = torch.repeat_interleave(torch.tensor(loads))[torch.randperm(1800)].view(900, 2).to(DEVICE)
    x, gains, seen = torch.randn(900, 32, device=DEVICE), torch.rand(900, 2, device=DEVICE), []
    for batch in routed.batches(ids, gains, 5, 2):
        moments = Moments(len(batch.experts), 32, DEVICE)
        for tile in batch.tiles(x):
            moments.add(tile.rows, tile.gains)
        for place, expert in enumerate(batch.experts.tolist()):
            rows = x[(ids == expert).nonzero()[:, 0]] * gains[ids == expert][:, None]
            torch.testing.assert_close(moments.second[place], rows.T @ rows, rtol=1e-4, atol=1e-3)
            seen.append((expert, batch.counts[place]))
        assert not torch.linalg.cholesky_ex(moments.hessian()).info.any()
    assert sorted(seen) == list(enumerate(loads))


def test_a_thin_expert_borrows_from_the_layer():
    torch.manual_seed(0)
    x = torch.randn(1, 4000, 16) @ torch.randn(16, 64) + torch.randn(1, 4000, 64) / 4
    pooled, thin, weight = Moments(1, 64, x.device), Moments(1, 64, x.device), torch.randn(1, 64, 64)
    pooled.add(x)
    thin.add(x[:, :3])
    alone, helped = (gptq.solve(weight, thin.hessian(prior), INT4).weight for prior in (None, pooled))
    assert loss(weight, helped, pooled.second) < 0.5 * loss(weight, alone, pooled.second)
