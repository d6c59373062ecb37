"""GPTQ's column loop for one block of input channels, for every matrix of a batch at once.

Weights are transposed, [matrices, K, N], so a column is contiguous. A program keeps its block of targets
[BLOCK, ROWS] in registers, and each column that it rounds moves the targets of the later ones.
"""

import triton
import triton.language as tl
from torch import Tensor

from .. import quant_types
from ..quant_types import Element
from ..utils import ceil_div

BLOCK = 32
_ROWS = 128


@triton.jit
def _nearest(x: tl.tensor, FP4: tl.constexpr) -> tl.tensor:
    if FP4:
        size = tl.minimum(tl.abs(x), 6.0)
        gap = tl.where(size < 2, 0.5, tl.where(size < 4, 1.0, 2.0))
        size = tl.floor(tl.div_rn(size, gap) + 0.5) * gap
        step = tl.where(x < 0, -size, size)
    else:
        step = tl.minimum(tl.maximum(tl.floor(x + 0.5), -8.0), 7.0)
    return step


@triton.jit(do_not_specialize=["first", "count"])
def _round_columns(
    Targets: tl.tensor,
    Errors: tl.tensor,
    Scales: tl.tensor,
    Feedback: tl.tensor,
    first: int,
    count: int,
    columns: int,
    rows: int,
    FP4: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    matrix = tl.program_id(1).to(tl.int64)
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    place = tl.arange(0, BLOCK)
    live = row < rows
    block = matrix * count * rows + row
    targets = tl.load(Targets + block[None, :] + place[:, None] * rows, (place < count)[:, None] & live, 0.0)
    steps = tl.zeros((BLOCK, ROWS), tl.float32)
    errors = tl.zeros((BLOCK, ROWS), tl.float32)
    corner = matrix * columns + first
    for index in range(BLOCK):
        here, wanted = (place == index)[:, None], live & (index < count)
        scale = tl.load(Scales + block + index * rows, wanted, 1.0)
        step = _nearest(tl.div_rn(tl.sum(tl.where(here, targets, 0.0), 0), scale), FP4)
        error = tl.load(Errors + (corner + index) * rows + row, wanted, 0.0) - step * scale
        later = (place > index) & (place < count)
        feedback = tl.load(Feedback + (corner + index) * columns + first + place, later, 0.0)
        targets += feedback[:, None] * error[None, :]
        steps = tl.where(here, step[None, :], steps)
        errors = tl.where(here, error[None, :], errors)
    tl.debug_barrier()  # the stores replace what other threads may still have to load
    mask = (place < count)[:, None] & live
    tl.store(Targets + block[None, :] + place[:, None] * rows, steps, mask)
    tl.store(Errors + (corner + place[:, None]) * rows + row[None, :], errors, mask)


def round_columns(
    targets: Tensor, errors: Tensor, scales: Tensor, feedback: Tensor, first: int, element: Element
) -> None:
    """Round columns `first` onward to INT4 or FP4, in place. All tensors are contiguous float32.

    `targets` [E, count, N], with count <= BLOCK, become steps of `scales` [E, count, N]. The same columns of
    `errors` [E, K, N] hold the weights, and become weight - step * scale. Column j's error moves column k's
    target by `feedback[e, j, k]` times as much.
    """
    (matrices, columns, rows), count = errors.shape, targets.shape[1]
    _round_columns[(ceil_div(rows, _ROWS), matrices)](
        Targets=targets,
        Errors=errors,
        Scales=scales,
        Feedback=feedback,
        first=first,
        count=count,
        columns=columns,
        rows=rows,
        FP4=element == quant_types.FP4,
        BLOCK=BLOCK,
        ROWS=_ROWS,
    )
