"""The PTX interpreter finds faults that are planted in a real kernel."""

import re

import pytest
import torch

from tests.support import kernels as k
from tests.support.ptx import machine
from tests.support.ptx.memory import Fault
from vllm_w4a8.kernels import reference
from vllm_w4a8.kernels.cuda import gemm
from vllm_w4a8.kernels.gemm import dense
from vllm_w4a8.kernels.tuning.plans import Plan
from vllm_w4a8.kernels.tuning.tiles import AmpereTile

pytestmark = pytest.mark.cpu_mode


@pytest.fixture
def is_right_with(monkeypatch):
    def run(pattern, replacement):
        program = machine.Program
        monkeypatch.setattr(
            machine, "Program", lambda ptx, name: program(re.sub(pattern, replacement, ptx), name)
        )
        gemm.kernel.cache_clear()
        weight, (q, scale) = k.random_weight(16, 144, group=64), k.random_rows(3, 144, k.INT8)
        plan = Plan(16, (AmpereTile(16, 4, 1, 1),))
        actual = dense.linear(q, scale, k.prepare(weight, k.INT8, "ampere"), None, k.MODEL, plan)
        return torch.equal(
            actual, reference.linear(q, scale, k.prepare(weight, k.INT8, "reference"), None, k.MODEL)
        )

    yield run
    gemm.kernel.cache_clear()


def test_with_no_fault(is_right_with):
    assert is_right_with("^", "")


def test_copies_that_are_never_waited_for(is_right_with):
    assert not is_right_with(r"wait_group \d+", "wait_group 99")


@pytest.mark.parametrize(
    ("pattern", "replacement", "message"),
    [
        (r"(wait_group \d+;[^;]*)bar\.sync\s+0;", r"\1", "race"),
        (r"(st\.global\.v4\.u32\s+\[%rd\d+)", r"\1+16", "none of the kernel's tensors"),
        (r"(ldmatrix[^;]*\[%r\d+)", r"\1+8", "misaligned"),
    ],
)
def test_what_a_sanitizer_would_find(is_right_with, pattern, replacement, message):
    with pytest.raises(Fault, match=message):
        is_right_with(pattern, replacement)
