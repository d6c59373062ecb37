"""Rounding chooses scales that fold, and leaves alone those that do."""

import pytest
import torch

from vllm_w4a8.kernels import ops
from vllm_w4a8.kernels.quant_types import FP8, INT8, QuantType
from vllm_w4a8.kernels.weights.rtn import make_foldable, quantize_int4

EDITS = {
    "ordinary": lambda w: w,
    "a column 12 times": lambda w: w[:, 3].mul_(12),
    "a column 40 times": lambda w: w[:, 3].mul_(40),
    "a column 300 times": lambda w: w[:, 3].mul_(300),
    "one weight": lambda w: w[5, 200].fill_(-1e4),
    "a faint group": lambda w: w[:, :128].mul_(1e-6),
    "a zero group": lambda w: w[:, :128].zero_(),
    "a dead row": lambda w: w[7].mul_(1e-36),
}


def folds(weight, element):
    return not ops.prepare(weight, QuantType(element), backend="triton").format.exact


@pytest.mark.parametrize(("element", "size", "columns"), [(INT8, 128, 512), (INT8, 32, 301), (FP8, 64, 384)])
@pytest.mark.parametrize("edit", EDITS)
def test_rounded_floats_always_fold(edit, element, size, columns):
    weight = torch.randn(2, 32, columns, generator=torch.Generator().manual_seed(0))
    EDITS[edit](weight[1])
    searched, rounded = quantize_int4(weight, size), quantize_int4(weight, size)
    count = make_foldable(rounded, weight, element)
    before, after = searched.dequantize(), rounded.dequantize()
    assert folds(rounded, element) and (count == 0) == folds(searched, element)
    assert (before != after).any(-1).sum() == count and torch.equal(before[0], after[0])
    # No worse than the search, plus the 8-bit step of a channel, which bounds any folded weight.
    step = weight.abs().amax(-1) / 100
    bound = (before - weight).square().mean(-1).sqrt() + step / 2
    assert ((after - weight).square().mean(-1).sqrt() <= bound).all()
