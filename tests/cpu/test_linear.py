"""The widened product is the exact one, rounded once."""

import pytest
import torch
import torch.nn.functional as F

from vllm_w4a8.cpu.linear import linear


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("leading", [(0,), (1,), (9,), (1, 9)])
@pytest.mark.parametrize("with_bias", [False, True])
def test_linear(dtype, leading, with_bias):
    generator = torch.Generator().manual_seed(0)
    # Whole numbers sum exactly in float32. The weight is two chunks and a part.
    x, weight, bias = (
        torch.randint(-8, 9, shape, generator=generator).to(dtype)
        for shape in ((*leading, 1024), (2100, 1024), (2100,))
    )
    bias = bias * with_bias
    expected = F.linear(x.float(), weight.float(), bias.float()).to(dtype)
    assert torch.equal(linear(x, weight, bias if with_bias else None), expected)
