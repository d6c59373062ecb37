"""GPTQ (Frantar et al., 2022) for a batch of matrices, with one factorization each and no inverse.

With H = U D Uᵀ and U unit upper triangular, GPTQ rounds column k from the target
w[k] + sum over j < k of (w[j] - q[j]) U[j, k], and that rounding's squared error costs D[k]. This is the LDLQ
form of Chee et al. (2023). Nothing here waits for the device.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..kernels.triton import gptq as kernel
from .grids import Grid, Scales


@dataclass(frozen=True)
class Solution:
    steps: Tensor  # float32 [E, N, K]
    scales: Scales
    weight: Tensor  # float32 [E, N, K]: what the steps and scales stand for
    failed: Tensor  # bool [E]: the Hessian did not factorize, so the matrix was rounded to nearest


def solve(weight: Tensor, hessian: Tensor, grid: Grid, sweeps: int = 1) -> Solution:
    """Round `weight` [E, N, K] to the grid, for inputs with the damped second moments `hessian` [E, K, K].

    Columns are taken from the largest input to the smallest. Groups and scales are fixed beforehand, so the
    order leaves no trace in the checkpoint. Then each of the `sweeps` rounds every column again, knowing all
    the others' errors. That is coordinate descent, and it never raises the cost.
    """
    weight = weight.float()
    order, feedback, costs, failed = _factorize(hessian)
    scales = grid.search(weight, costs.gather(1, order.argsort()))
    values = scales.values()

    def by_column(of_groups: Tensor) -> Tensor:
        return of_groups.repeat_interleave(grid.group_size, -1)[..., : weight.shape[-1]]

    # A shift moves a column's target and its rounded value alike, so the loop need not know of it.
    if scales.shifts is not None:
        weight = weight - by_column(scales.shifts * values)
    batch = torch.arange(len(weight), device=weight.device)[:, None]
    errors = weight.mT.contiguous()[batch, order]  # a column holds its weights until it is rounded
    sizes, steps = values.mT.contiguous()[batch, order // grid.group_size], torch.empty_like(errors)

    def round_block(targets: Tensor, before: Tensor, block: slice) -> None:
        arguments = (
            (targets := targets.contiguous()),
            before,
            sizes[:, block].contiguous(),
            feedback,
            block.start,
        )
        round_columns(*arguments, grid) if weight.is_cpu else kernel.round_columns(*arguments, grid.element)
        steps[:, block] = targets

    blocks = [slice(first, first + kernel.BLOCK) for first in range(0, weight.shape[-1], kernel.BLOCK)]
    for block in blocks:
        done = slice(block.start)
        round_block(
            torch.baddbmm(errors[:, block], feedback[:, done, block].mT, errors[:, done]), errors, block
        )
    feedback = _reordered(hessian, order)
    feedback.div_(feedback.diagonal(dim1=1, dim2=2)[:, None].clone()).masked_fill_(failed[:, None, None], 0)
    for _ in range(sweeps):
        changes = steps * sizes  # a column holds its rounded values until it is rounded again
        for block in blocks:
            round_block(torch.baddbmm(changes[:, block], feedback[:, :, block].mT, errors), changes, block)
            errors[:, block] += changes[:, block]
    steps = steps[batch, order.argsort()].mT.contiguous()
    shifted = steps if scales.shifts is None else by_column(scales.shifts).add(steps)
    return Solution(steps, scales, by_column(values) * shifted, failed)


def round_columns(
    targets: Tensor, errors: Tensor, scales: Tensor, feedback: Tensor, first: int, grid: Grid
) -> None:
    """The Triton kernel's `round_columns` in PyTorch: its specification, and the CPU path."""
    for index in range(targets.shape[1]):
        column, done = first + index, slice(first, first + index)
        target = torch.baddbmm(targets[:, index, None], feedback[:, None, done, column], errors[:, done])
        targets[:, index] = grid.nearest(target[:, 0] / scales[:, index])
        errors[:, column].addcmul_(targets[:, index], scales[:, index], value=-1)


def _factorize(hessian: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The order of the columns, U and D in that order, and which matrices failed and got the identity."""
    rising = hessian.diagonal(dim1=1, dim2=2).argsort(stable=True)
    # The Cholesky factor in the opposite order, read backwards, is upper triangular.
    lower, info = torch.linalg.cholesky_ex(_reordered(hessian, rising))
    failed = (info != 0) | ~lower.sum((1, 2)).isfinite()
    upper = lower.flip(1, 2).masked_fill_(failed[:, None, None], 0).contiguous()
    pivots = upper.diagonal(dim1=1, dim2=2).masked_fill(failed[:, None], 1)
    return rising.flip(1), upper.div_(pivots[:, None]), pivots.square(), failed


def _reordered(hessian: Tensor, order: Tensor) -> Tensor:
    batch = torch.arange(len(hessian), device=hessian.device)[:, None]
    return hessian[batch, order].gather(2, order[:, None].expand(-1, order.shape[1], -1))
