"""What `vllm-w4a8 check` runs."""

import pytest
import torch

from tests.support import kernels as k
from vllm_w4a8.cli import check, main
from vllm_w4a8.kernels import backends, verify
from vllm_w4a8.kernels.quant_types import INT8, NVFP4

TINY = verify.Shape(experts=2, hidden=80, width=48, top_k=1)


def test_a_wrong_kernel_is_named(monkeypatch, capsys):
    def gemm(problem, tile):
        type(backends.TRITON).gemm(backends.TRITON, problem, tile)
        if problem.weight.format.weight == NVFP4:
            problem.out[0, -1] = torch.nan

    monkeypatch.setattr(backends.TRITON, "tiles", k.TRITON_TILES[:1])
    monkeypatch.setattr(backends.TRITON, "gemm", gemm)
    wrong = check.disagreements("triton", INT8, TINY, k.DEVICE, k.MODEL)
    cases = k.TRITON_TILES[0], "the sum with the next norm"
    assert wrong == [f"NVFP4 x INT8 on triton, {case}: off by nan%" for case in cases]
    assert "MXFP4 x INT8 on triton: 2 of 2 cases agree" in capsys.readouterr().out


@pytest.mark.slow
def test_cuda_is_checked_from_routers_and_with_its_gemv(monkeypatch, capsys):
    monkeypatch.setattr(backends.AMPERE, "tiles", k.AMPERE_TILES[:1])
    assert not check.disagreements("ampere", INT8, TINY._replace(experts=8, top_k=2), k.DEVICE, k.MODEL)
    printed = capsys.readouterr().out
    assert printed.count("on ampere: 10 of 10 cases") == 3
    assert "INT8 on the GEMV: 8 of 8 cases" in printed and "16 bits on the GEMV: 4 of 4 cases" in printed


@pytest.mark.gpu
def test_the_command_checks_and_times(capsys):
    main(["check", "--kernels", "ampere"])
    *_, header, last = [line for line in capsys.readouterr().out.splitlines() if not line.startswith("FP8")]
    assert header.startswith("Tokens") and last.startswith("INT8 on ampere")
    assert all(float(time) > 0 for time in last.split()[3:])


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_the_command_needs_a_gpu():
    with pytest.raises(SystemExit, match="needs an NVIDIA GPU"):
        main(["check"])
