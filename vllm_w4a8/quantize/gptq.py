"""GPTQ (Frantar et al., 2022) for a batch of matrices, with one factorization each and no inverse.

With H = U D Uᵀ and U unit upper triangular, GPTQ rounds column k from the target
w[k] + sum over j < k of (w[j] - q[j]) U[j, k], and that rounding's squared error costs D[k]. This is the LDLQ
form of Chee et al. (2023). Nothing here waits for the device.
"""

from dataclasses import dataclass
from functools import partial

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


def solve(weight: Tensor, hessian: Tensor, grid: Grid) -> Solution:
    """Round `weight` [E, N, K] to the grid, for inputs with the damped second moments `hessian` [E, K, K].

    Columns are taken from the largest input to the smallest. Groups and scales are fixed beforehand, so the
    order leaves no trace in the checkpoint.
    """
    weight = weight.float()
    order, feedback, costs, failed = _factorize(hessian)
    places = order.argsort()
    scales = grid.search(weight, costs.gather(1, places))
    values = scales.values()
    by_group = values.mT.contiguous()
    batch = torch.arange(len(weight), device=weight.device)[:, None]
    errors = weight.mT.contiguous()[batch, order]  # a column holds its weights until it is rounded
    steps = torch.empty_like(errors)
    round_block = (
        partial(round_columns, grid=grid)
        if weight.is_cpu
        else partial(kernel.round_columns, element=grid.element)
    )
    for first in range(0, weight.shape[-1], kernel.BLOCK):
        block = slice(first, first + kernel.BLOCK)
        targets = torch.baddbmm(
            errors[:, block], feedback[:, :first, block].mT, errors[:, :first]
        ).contiguous()
        round_block(targets, errors, by_group[batch, order[:, block] // grid.group_size], feedback, first)
        steps[batch, order[:, block]] = targets
    steps = steps.mT.contiguous()
    rounded = values.repeat_interleave(grid.group_size, -1)[..., : weight.shape[-1]] * steps
    return Solution(steps, scales, rounded, failed)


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
    size = hessian.shape[-1]
    rising = hessian.diagonal(dim1=1, dim2=2).argsort(stable=True)
    batch = torch.arange(len(hessian), device=hessian.device)[:, None]
    # The Cholesky factor in the opposite order, read backwards, is upper triangular.
    lower, info = torch.linalg.cholesky_ex(
        hessian[batch, rising].gather(2, rising[:, None].expand(-1, size, -1))
    )
    failed = (info != 0) | ~lower.sum((1, 2)).isfinite()
    upper = lower.flip(1, 2).masked_fill_(failed[:, None, None], 0).contiguous()
    pivots = upper.diagonal(dim1=1, dim2=2).masked_fill(failed[:, None], 1)
    return rising.flip(1), upper.div_(pivots[:, None]), pivots.square(), failed
