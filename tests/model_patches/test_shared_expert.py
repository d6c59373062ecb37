"""A few tokens' shared expert runs in the routed experts' call, and gives what vLLM's own would."""

from dataclasses import replace

import pytest
import torch
from torch import nn
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.linear import ReplicatedLinear
from vllm.model_executor.model_loader import get_model
from vllm.model_executor.models.qwen3_moe import Qwen3MoeMLP

from tests.conftest import ON_GPU
from tests.model_patches.test_architectures import TRACED, write
from tests.support.engine import decoded_logprobs, prompt_logprobs
from tests.support.float_formats import EXPERTS
from tests.support.formats import FORMATS
from tests.support.models import random_tokens, write_model
from tests.support.plugin import distance, layer_context, model_context, model_of, w4a8_engine
from tests.support.reloading import reload_folder
from vllm_w4a8.engine import startup
from vllm_w4a8.kernels import ops
from vllm_w4a8.layers.shared_mlp import SharedMLP
from vllm_w4a8.loading.moe_support import RouterNeed
from vllm_w4a8.model_patches import hoist
from vllm_w4a8.model_patches.shared_expert import Apart
from vllm_w4a8.report import report

SHORT, LONG = random_tokens(4), random_tokens(40)
DTYPE = "bfloat16" if ON_GPU else "float32"
SCALED = dict(routed_scaling_factor=2.5, n_shared_experts=2)
MODELS = {"qwen2_moe": {}, "qwen3_5_moe_text": {}, "glm4_moe": SCALED, "deepseek_v3": SCALED}


@pytest.fixture(autouse=True)
def plain_attention(monkeypatch):
    monkeypatch.setenv("VLLM_MLA_DISABLE", "1")


def serve(model, options, **arguments):
    """The log-probabilities, the calls that fused in the short prompt and in the long one, and the report."""
    with w4a8_engine(model, options, dtype=DTYPE, **arguments) as llm:
        logprobs, calls = [], [report(model_of(llm)).shared_calls]
        for prompt in SHORT, LONG:
            logprobs.append(prompt_logprobs(llm, prompt))
            calls.append(report(model_of(llm)).shared_calls)
        return logprobs, (calls[1] - calls[0], calls[2] - calls[1]), report(model_of(llm))


def unfused(monkeypatch, model, options):
    with monkeypatch.context() as patch:
        patch.setattr(startup, "fuse_shared_experts", lambda *given: None)
        logprobs, calls, _ = serve(model, options)
    assert calls == (0, 0)
    return logprobs


@pytest.mark.parametrize(
    ("architecture", "options", "arguments"),
    [
        ("qwen2_moe", {"attention_bits": 16}, {}),
        pytest.param("qwen3_5_moe_text", {}, {}, marks=pytest.mark.cpu_mode),
        ("glm4_moe", {}, {}),
        pytest.param("glm4_moe", {"activations": "fp8"}, {}, marks=pytest.mark.cpu_mode),
        pytest.param("deepseek_v3", {}, TRACED, marks=pytest.mark.cpu_mode),
        pytest.param("glm4_moe", {"attention_bits": 16}, TRACED, marks=pytest.mark.cpu_mode),
    ],
    ids=["gate-16", "gate-8", "unhoisted-8", "fp8", "compiled-8", "compiled-unhoisted-16"],
)
def test_it_gives_what_vllms_shared_expert_gives(tmp_path, monkeypatch, architecture, options, arguments):
    if architecture == "glm4_moe" and "activations" not in options:
        monkeypatch.setattr(hoist, "HOISTS", {})  # as for an architecture that has no row
    model = write(tmp_path, architecture, **MODELS[architecture])
    logprobs, calls, summary = serve(model, options, **arguments)
    layers = 2 if architecture.startswith("qwen") else 1
    assert calls == (layers, 0) and f"shared experts fused for a few tokens: {layers} of {layers}\n" in str(
        summary
    )
    for found, wanted in zip(logprobs, unfused(monkeypatch, model, options), strict=True):
        assert distance(found, wanted) < (0.03 if ON_GPU else 1e-5)


@pytest.mark.parametrize("architecture", ["qwen2_moe", "glm4_moe"])
def test_beyond_the_second_stream_the_experts_sum_adds_it(tmp_path, monkeypatch, architecture):
    model, added = write(tmp_path, architecture, **MODELS[architecture]), []
    wanted = unfused(monkeypatch, model, {})[1]
    monkeypatch.setenv("VLLM_SHARED_EXPERTS_STREAM_TOKEN_THRESHOLD", "16")
    monkeypatch.setattr(ops, "moe", lambda call, moe=ops.moe: (added.append(call.shared_output), moe(call)))
    assert distance(serve(model, {})[0][1], wanted) < (0.03 if ON_GPU else 1e-5)
    assert added[-1].values.shape[0] >= len(LONG) and (added[-1].gates is None) == (
        architecture == "glm4_moe"
    )


def test_it_is_fused_behind_vllms_top_k_too(tmp_path, monkeypatch):
    monkeypatch.setattr("vllm_w4a8.layers.moe.need_for_router", lambda *given: RouterNeed.CUSTOM)
    model, options = write(tmp_path, "glm4_moe", **SCALED), {"attention_bits": 16}
    logprobs, calls, summary = serve(model, options)
    assert calls == (1, 0) and "vLLM's top-k" in str(summary)
    assert distance(logprobs[0], unfused(monkeypatch, model, options)[0]) < (0.03 if ON_GPU else 1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize(("architecture", "bits"), [("qwen2_moe", 16), ("glm4_moe", 8)])
def test_compiled_and_in_cuda_graphs(tmp_path, monkeypatch, architecture, bits):
    model, options = write(tmp_path, architecture, **MODELS[architecture]), {"attention_bits": bits}
    logprobs, calls, summary = serve(model, options, compilation_config={"cudagraph_capture_sizes": [4, 64]})
    assert calls == (0, 0) and summary.shared_calls > 0  # as the graphs were captured
    for found, wanted in zip(logprobs, unfused(monkeypatch, model, options), strict=True):
        assert distance(found, wanted) < 0.03


def test_with_8_bit_weights_a_token_has_the_same_bits_in_any_batch(tmp_path, monkeypatch):
    monkeypatch.setattr(hoist, "HOISTS", {})
    with w4a8_engine(write(tmp_path, "glm4_moe", **SCALED), {}, dtype="bfloat16") as llm:
        model = model_of(llm)
        runner, before = model.model.layers[1].mlp.experts, report(model).shared_calls
        device = next(runner.parameters()).device
        x, logits = 3 * torch.randn(64, 256, device=device).bfloat16(), torch.randn(64, 4, device=device)

        @torch.inference_mode()
        def run(rows, logits):
            with set_forward_context(None, llm.llm_engine.vllm_config, num_tokens=len(rows)):
                return runner(rows, logits)

        assert torch.cat(list(map(run, x.split(2), logits.split(2)))).equal(run(x, logits))
        assert report(model).shared_calls - before == 32


@pytest.mark.parametrize("bits", [16, 8])
def test_it_follows_new_weights(tmp_path, bits):
    first, second = (write(tmp_path / str(seed), "qwen2_moe", seed=seed) for seed in (0, 1))
    options = {"attention_bits": bits}
    with w4a8_engine(second, options, dtype=DTYPE) as llm:
        (fresh,) = decoded_logprobs(llm, [SHORT])
    with w4a8_engine(first, options, dtype=DTYPE) as llm:
        assert distance(decoded_logprobs(llm, [SHORT])[0], fresh) > 0.5
        reload_folder(llm, second)
        before = report(model_of(llm)).shared_calls
        assert decoded_logprobs(llm, [SHORT])[0].equal(fresh) and report(model_of(llm)).shared_calls > before


@pytest.mark.cpu_mode
@pytest.mark.parametrize(
    ("form", "options", "arguments", "reason"),
    [
        (None, {"hoist": False}, {}, Apart.OFF),
        (None, {"attention_bits": 4}, {}, Apart.WEIGHTS),
        (None, {}, dict(enable_lora=True), Apart.LORA),
        (replace(FORMATS["gptq-act-order"], targets=EXPERTS), {}, {}, Apart.NO_KERNEL),
        (None, {}, dict(dtype="float16"), Apart.RUNNER),
        (None, {}, {}, Apart.INVARIANT),
    ],
    ids=["off", "4-bit", "lora", "reordered", "float16-guard", "invariant"],
)
def test_the_summary_says_why_it_runs_apart(tmp_path, monkeypatch, form, options, arguments, reason):
    model = write(tmp_path / "float", "deepseek_v3", **SCALED)
    with model_context(form.write(model, tmp_path)[0] if form else model, options, **arguments) as config:
        monkeypatch.setenv(
            "VLLM_BATCH_INVARIANT", str(int(reason is Apart.INVARIANT))
        )  # past CPU mode's check
        summary = report(get_model(vllm_config=config))
    assert f"shared experts fused for a few tokens: 0 of 1 ({reason.value})" in str(summary)


class Variation(Qwen3MoeMLP):
    def __init__(self, formula):
        super().__init__(
            64, 32, "silu", reduce_results=False, expert_gate=ReplicatedLinear(64, 1, bias=False)
        )
        self.formula = formula

    def forward(self, x):
        return self.formula(self, super().forward, x)


def _with(module, **children):
    for name, child in children.items():
        setattr(module, name, child)
    return module


@pytest.mark.cpu_mode
def test_a_module_that_does_anything_else_is_not_recognized(tmp_path):
    def steps(mlp, x, between=lambda y: y, gate=torch.sigmoid):
        return gate(mlp.expert_gate(x)[0]) * mlp.down_proj(mlp.act_fn(between(mlp.gate_up_proj(x)[0])))[0]

    formulas = {
        "same": lambda mlp, stock, x: stock(x),
        "spelled out": lambda mlp, stock, x: steps(mlp, x),
        "scaled output": lambda mlp, stock, x: stock(x) * 0.5,
        "input scaled in place": lambda mlp, stock, x: stock(x.mul_(2)),
        "residual": lambda mlp, stock, x: stock(x) + x,
        "clamped": lambda mlp, stock, x: steps(mlp, x, between=lambda y: y.clamp(max=30)),
        "other gate": lambda mlp, stock, x: steps(mlp, x, gate=torch.tanh),
        "in float16": lambda mlp, stock, x: stock(x) / (1 + (x.dtype == torch.float16)),
        "in a large batch": lambda mlp, stock, x: stock(x) / (1 + (len(x) > 256)),
        "pair": lambda mlp, stock, x: (stock(x), None),
        "raises": lambda mlp, stock, x: mlp.missing,
    }
    with layer_context(write_model(tmp_path, "qwen3")):
        modules = {name: Variation(formula) for name, formula in formulas.items()}
        modules["norm"] = _with(Variation(formulas["same"]), norm=nn.LayerNorm(64))
        modules["other activation"] = _with(Variation(formulas["same"]), act_fn=nn.GLU())
        modules["biased gate"] = _with(Variation(formulas["same"]), expert_gate=ReplicatedLinear(64, 1))
        assert [name for name, module in modules.items() if SharedMLP.of(module, 64, torch.float16)] == [
            "same",
            "spelled out",
        ]
        assert not any("forward" in vars(layer) for module in modules.values() for layer in module.modules())
