"""Which unquantized linears take our GEMV, and what they give."""

import pytest
import torch

from tests.support import kernels as k
from tests.support.models import write_model
from tests.support.plugin import engine_config, load_model
from tests.support.ptx import launching
from vllm_w4a8.engine.float_linears import use_gemv
from vllm_w4a8.kernels import ops, reference
from vllm_w4a8.layers.float_gemv import linears_on_gemv
from vllm_w4a8.layers.target import Target
from vllm_w4a8.options import Options
from vllm_w4a8.report import report

FLOAT_ATTENTION = {"attention_bits": 16}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"), "qwen2_moe")


def offered(source, capability=90, options=None, dtype="float16", **arguments):
    """A model from CPU mode, as start-up would leave it on that card."""
    model = load_model(source, FLOAT_ATTENTION, dtype=dtype)
    config = engine_config(source, FLOAT_ATTENTION, dtype=dtype, **arguments)
    use_gemv(model, config, Options(**options or {}), Target(capability))
    return model


def test_attention_takes_it_for_up_to_four_tokens(source, monkeypatch):
    model = load_model(source, FLOAT_ATTENTION, dtype="float16") if k.ON_GPU else offered(source)
    if k.ON_GPU and Target.here().capability != 90:
        pytest.skip("needs Hopper")
    layers = range(len(model.model.layers))
    names = [f"model.layers.{n}.self_attn.{leaf}" for n in layers for leaf in ("qkv_proj", "o_proj")]
    assert sorted(linears_on_gemv(model)) == sorted(names)
    assert f"unquantized linears on our GEMV for a few tokens: {len(names)}" in str(report(model))

    if not k.ON_GPU:
        launching.install(monkeypatch)
    taken, gemv, layer = [], ops.gemv, model.get_submodule(names[0])
    monkeypatch.setattr(ops, "gemv", lambda x, *rest: taken.append(len(x)) or gemv(x, *rest))
    assert layer.bias is not None
    for tokens in 0, 1, 4, 5:
        x = k.random(tokens, layer.input_size).half()
        expected = reference.float_mm(x, layer.weight, layer.bias)
        with torch.no_grad():
            actual = layer.quant_method.apply(layer, x, layer.bias)
        torch.testing.assert_close(actual.float(), expected, rtol=2e-3, atol=2e-3)
    assert taken == [1, 4]

    shifted = torch.cat([layer.weight.new_zeros(1), layer.weight.flatten()])[1:].view_as(layer.weight)
    for weight, bias in (shifted, layer.bias), (layer.weight, layer.bias.repeat_interleave(2)[::2]):
        with torch.no_grad():
            actual = torch.ops.w4a8.gemv_or_cublas(x[:1], weight, bias)
        torch.testing.assert_close(actual.float(), expected[:1], rtol=2e-3, atol=2e-3)
    assert taken == [1, 4]


@pytest.mark.cpu_mode
@pytest.mark.parametrize(
    "given",
    [
        {"capability": 89},
        {"dtype": "float32"},
        {"options": {"hoist": False}},
        {"options": {"kernels": "triton"}},
        {"enable_lora": True},
    ],
    ids=str,
)
def test_where_vllm_keeps_them(source, given):
    assert report(offered(source, **given)).floats_on_gemv == 0


@pytest.mark.cpu_mode
def test_batch_invariant_mode_keeps_them(source, monkeypatch):
    model, config = load_model(source, FLOAT_ATTENTION, dtype="float16"), engine_config(source)
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    use_gemv(model, config, Options(), Target(90))
    assert not linears_on_gemv(model)
