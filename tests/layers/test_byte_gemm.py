"""Which GEMM a layer with 8-bit weights gets, and what that is given."""

import pytest
import torch

from tests.support import kernels as k
from tests.support.models import write_model
from tests.support.plugin import load_model
from tests.support.ptx import launching
from vllm_w4a8.kernels import ops
from vllm_w4a8.kernels.quant_types import FP8, INT8
from vllm_w4a8.layers.byte_gemm import GEMV, SCALED_MM
from vllm_w4a8.layers.target import Target
from vllm_w4a8.report import report


@pytest.mark.parametrize(
    ("capability", "element", "kernels", "expected"),
    [
        (90, INT8, "auto", GEMV),
        (90, INT8, "triton", "cutlass"),
        (86, INT8, "auto", GEMV),
        (89, FP8, "auto", "cutlass"),
        (120, INT8, "auto", "triton"),
    ],
)
def test_the_choice(capability, element, kernels, expected):
    assert Target(capability).byte_backend(element, kernels) == expected


@pytest.mark.cpu_mode
def test_the_gemv_quantizes_for_a_linear_and_for_the_head(tmp_path, monkeypatch):
    source, x = write_model(tmp_path, "qwen3"), torch.randn(2, 256).half()

    def outputs(backend):
        model = load_model(source, {"head_bits": 8}, dtype="float16")
        layers = report(model).layers
        assert {*layers["attention"], *layers["head"]} == {
            f"INT8 (per channel) x INT8 (per token) on {backend}"
        }
        with monkeypatch.context() as patch:
            if backend == GEMV:
                patch.setattr(ops, "quantize", None)
                patch.setattr(ops, "quantize_within_op", None)
            head = model.lm_head.quant_method.apply(model.lm_head, x)
            return model.model.layers[0].self_attn.o_proj(x)[0], head

    expected = outputs("reference")
    launching.install(monkeypatch)
    monkeypatch.setattr(Target, "byte_backend", lambda *given: GEMV)
    assert all(map(torch.equal, outputs(GEMV), expected))


@pytest.mark.gpu
@pytest.mark.parametrize("biased", [False, True])
def test_the_gemv_has_the_bits_of_cutlass(biased):
    x, values = k.random(40, 2880), torch.randint(-127, 128, (4096, 2880), dtype=k.INT8, device=k.DEVICE)
    layer = values, torch.rand(4096, 1, device=k.DEVICE) / 3000, k.random(4096) if biased else None, k.MODEL
    expected = SCALED_MM["cutlass"](*ops.quantize(x, k.INT8), *layer)
    for tokens in 2 * (1, 3, 8, 9, 40):
        assert torch.equal(SCALED_MM[GEMV](x[:tokens], None, *layer), expected[:tokens])
    assert torch.equal(SCALED_MM[GEMV](x.view(2, 20, -1), None, *layer), expected.view(2, 20, -1))
    static = ops.quantize(x, k.INT8, x.new_full((1,), 0.03, dtype=torch.float32))
    assert torch.equal(SCALED_MM[GEMV](*static, *layer), SCALED_MM["cutlass"](*static, *layer))
