"""Experts whose packed weights lie past 32-bit offsets. This takes 9 GB of GPU memory."""

from dataclasses import replace

import pytest
import torch

from tests.support import kernels as k
from vllm_w4a8.kernels import ops
from vllm_w4a8.kernels.moe import TopK
from vllm_w4a8.kernels.weights import KernelWeight

EXPERTS, HIDDEN, WIDTH = 384, 7168, 2048


def as_last_expert(weight):
    """The others are all zeros."""
    tensors = weight.values, weight.group_scales, weight.channel_scales
    padded = [tensor.new_zeros(EXPERTS, *tensor.shape[1:]) for tensor in tensors]
    for whole, last in zip(padded, tensors, strict=True):
        whole[-1:] = last
    return KernelWeight(*padded, replace(weight.format, experts=EXPERTS))


@pytest.mark.gpu
@k.each_backend
def test_the_last_expert_gives_what_it_gives_alone(backend):
    alone = (
        k.prepare(k.random_weight(1, 2 * WIDTH, HIDDEN), k.INT8, backend, True),
        k.prepare(k.random_weight(1, HIDDEN, WIDTH), k.INT8, backend),
    )
    many = [as_last_expert(weight) for weight in alone]
    assert many[0].values.nbytes > 2**32 and many[1].values.nbytes > 2**31
    for tokens in 1, 200:
        x = torch.randn(tokens, HIDDEN, device=k.DEVICE).to(k.MODEL)
        ones = torch.ones(tokens, 1, device=k.DEVICE)
        actual, expected = x * torch.nan, x * torch.nan
        ops.moe(k.moe_call(x, many, TopK(ones.int() * (EXPERTS - 1), ones), actual))
        ops.moe(k.moe_call(x, alone, TopK(ones.int() * 0, ones), expected))
        assert expected.any(1).all() and torch.equal(actual, expected)
    del many
    torch.cuda.empty_cache()
