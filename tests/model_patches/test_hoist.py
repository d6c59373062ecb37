"""The hoist in the real engine: who quantizes, and that it changes no result."""

import json

import pytest
import torch
from vllm.compilation.counter import compilation_counter
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear

from tests.support.compressed import (
    FP8_STATIC,
    INT8_STATIC,
    quantization_config,
    read_tensors,
    write_checkpoint,
    write_compressed,
)
from tests.support.engine import prompt_logprobs
from tests.support.models import ARCHITECTURES, random_tokens, write_model
from tests.support.plugin import counted_quantizations, distance, model_of, plugin_log, w4a8_engine
from vllm_w4a8.model_patches.hoist import Unhoisted
from vllm_w4a8.report import report

pytestmark = pytest.mark.cpu_mode

TOKENS = random_tokens(48)
LAYERS = 2
# vLLM's piecewise torch.compile without Inductor's code generation, which is slow and changes roundings.
TRACED = dict(compilation_config={"mode": 3, "backend": "eager", "custom_ops": ["none"]})


def run(model, options=None, **arguments):
    """One forward pass: its log-probabilities, its quantizations, and the report after it."""
    with w4a8_engine(model, options, **arguments) as llm:
        with counted_quantizations() as counts:
            logprobs = prompt_logprobs(llm, TOKENS)
        return logprobs, counts, report(model_of(llm))


def check_hoisted(counts, summary, moe):
    assert (summary.norms_hoisted, summary.norms) == (2 * LAYERS, 2 * LAYERS)
    assert counts["fused"] == 2 * LAYERS
    assert counts["separate"] == (1 if moe else 2) * LAYERS  # o_proj, and a dense down_proj
    assert counts["kept"] == (LAYERS if moe else 0)  # only a router reads the 16-bit values
    assert summary.moe_hand_overs == summary.moe_calls
    assert (summary.moe_calls >= LAYERS) == moe


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_hoisting_changes_only_who_quantizes(tmp_path, architecture):
    model, moe = write_model(tmp_path, architecture), architecture not in ("llama", "qwen3")
    hoisted, counts, summary = run(model)
    check_hoisted(counts, summary, moe)
    routers = LAYERS if moe else 0
    assert counts["routed"] == summary.routers_hoisted == routers
    with compilation_counter.expect(num_graphs_seen=1):
        traced, counts, summary = run(model, **TRACED)
    check_hoisted(counts, summary, moe)
    assert counts["routed"] == routers

    plain, counts, summary = run(model, {"hoist": False})
    assert (summary.norms_hoisted, summary.moe_hand_overs, counts["fused"]) == (0, 0, 0)
    assert counts["separate"] == (2 if moe else 4) * LAYERS  # the experts quantize inside their own op
    torch.testing.assert_close(hoisted, plain, atol=1e-5, rtol=0)
    torch.testing.assert_close(traced, plain, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("architecture", "inputs"),
    [pytest.param("llama", FP8_STATIC, marks=pytest.mark.slow), ("olmoe", INT8_STATIC)],
)
def test_static_scales_are_hoisted_under_inductor(tmp_path, architecture, inputs):
    source = write_model(tmp_path / "float", architecture)
    model = write_compressed(source, tmp_path / "static", quantization_config(inputs=inputs))
    compiled, counts, summary = run(model, compilation_config={"mode": 3})
    check_hoisted(counts, summary, moe=architecture != "llama")
    plain, _, _ = run(model, {"hoist": False})
    assert distance(compiled, plain) < 1e-3


def test_shared_experts_take_the_same_activation(tmp_path):
    model = write_model(tmp_path / "routed", "qwen3_moe", shared_expert_intermediate_size=128)
    tensors, generator = read_tensors(model), torch.Generator().manual_seed(0)
    shapes = {".gate_proj": (128, 256), ".up_proj": (128, 256), ".down_proj": (256, 128), "_gate": (1, 256)}
    for layer in range(LAYERS):
        for name, shape in shapes.items():
            weight = torch.randn(shape, generator=generator) / shape[1] ** 0.5
            tensors[f"model.layers.{layer}.mlp.shared_expert{name}.weight"] = weight
    model = write_checkpoint(tmp_path / "shared", json.loads((model / "config.json").read_text()), tensors)

    hoisted, counts, summary = run(model)
    assert summary.layers["shared experts"] == {
        "INT8 (per channel) x INT8 (per token) on reference": 2 * LAYERS
    }
    assert counts["separate"] == 2 * LAYERS  # o_proj and the shared down_proj
    torch.testing.assert_close(hoisted, run(model, {"hoist": False})[0], atol=1e-5, rtol=0)


@pytest.mark.parametrize("arguments", [{}, TRACED], ids=["eager", "traced"])
def test_a_norm_before_unquantized_attention_takes_the_kernel_without_quantizing(tmp_path, arguments):
    model, options = write_model(tmp_path, "qwen3_moe"), {"attention_bits": 16}
    logprobs, counts, summary = run(model, options, **arguments)
    assert summary.layers["attention"] == {"unquantized": 2 * LAYERS}
    assert (summary.norms_hoisted, counts["fused"], counts["separate"]) == (LAYERS, LAYERS, 0)
    assert summary.norms_unquantized == counts["unquantized"] == LAYERS
    assert f"norms hoisted: 2 of 4 ({Unhoisted.UNQUANTIZED.value})" in str(summary)

    plain, counts, summary = run(model, options | {"hoist": False})
    assert summary.norms_unquantized == counts["unquantized"] == 0
    torch.testing.assert_close(logprobs, plain, atol=1e-5, rtol=0)


def test_another_architecture_runs_unhoisted_and_says_so(tmp_path):
    with plugin_log() as log:
        logprobs, counts, summary = run(write_model(tmp_path, "qwen2"))
    assert logprobs.isfinite().all()
    assert (summary.norms_hoisted, counts["fused"], counts["separate"]) == (0, 0, 4 * LAYERS)
    assert "norms hoisted: 0 of 4 (the architecture is not one that the plugin hoists)" in log.getvalue()


def test_a_lost_hand_over_is_logged_once_and_changes_no_result(tmp_path):
    with w4a8_engine(write_model(tmp_path, "mixtral")) as llm, plugin_log() as log:
        expected, model = prompt_logprobs(llm, TOKENS), model_of(llm)
        before = report(model)
        for layer in model.model.layers:  # a new tensor, as a data-parallel dispatch would make
            layer.block_sparse_moe.register_forward_pre_hook(lambda block, inputs: inputs[0].clone())
        torch.testing.assert_close(prompt_logprobs(llm, TOKENS), expected, atol=1e-5, rtol=0)
        after = report(model)
    assert (after.moe_calls, after.moe_hand_overs) == (before.moe_calls + LAYERS, before.moe_hand_overs)
    assert log.getvalue().count("the experts quantize them again") == 1


def test_a_hoisted_router_multiplies_only_if_the_hand_over_is_lost(tmp_path, monkeypatch):
    with plugin_log() as log, w4a8_engine(write_model(tmp_path, "qwen3_moe")) as llm:
        assert f"routers hoisted: {LAYERS}" in log.getvalue()
        products, multiply = [], GateLinear.forward
        monkeypatch.setattr(GateLinear, "forward", lambda *given: products.append(1) or multiply(*given))
        expected = prompt_logprobs(llm, TOKENS)
        assert not products
        for layer in model_of(llm).model.layers:
            layer.mlp.register_forward_pre_hook(lambda block, inputs: inputs[0].clone())
        torch.testing.assert_close(prompt_logprobs(llm, TOKENS), expected, atol=1e-5, rtol=0)
        assert len(products) == LAYERS
