"""The experts' sum computes the next layer's norm where a compiled graph allows it, and nowhere else."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from vllm.compilation.passes.inductor_pass import InductorPass
from vllm.config import CompilationConfig
from vllm.forward_context import set_forward_context
from vllm.model_executor.model_loader import get_model
from vllm.utils.torch_utils import LayerName

from tests.model_patches.test_architectures import write
from tests.support.engine import prompt_logprobs
from tests.support.float_formats import FP8_FORMATS
from tests.support.models import random_tokens, write_model
from tests.support.plugin import distance, engine_config, model_context, model_of, w4a8_engine
from vllm_w4a8.layers.base import methods_of
from vllm_w4a8.model_patches.norm_pass import NormPass, add_norm_pass
from vllm_w4a8.report import report

COMPILED = {"mode": 3, "cudagraph_mode": "NONE"}  # a CUDA graph's replays would not be counted
PASS_KEY = "post_grad_custom_post_pass"
SOME, MANY = random_tokens(48), random_tokens(300)  # a shared expert has a second stream for the first


@pytest.fixture(autouse=True)
def nothing_is_cached(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "cache"))


def run(llm, tokens):
    """One pass: its log-probabilities, and how many norms the experts computed."""
    before = report(model_of(llm)).moe_fused_norms
    return prompt_logprobs(llm, tokens), report(model_of(llm)).moe_fused_norms - before


@pytest.mark.parametrize(
    ("architecture", "attention_bits", "fused"),
    [
        ("qwen3_moe", 8, [1, 1]),
        ("glm4_moe", 16, [0, 1]),
        pytest.param("qwen3_moe", 16, [1, 1], marks=pytest.mark.slow),
    ],
)
def test_the_sum_computes_the_next_norm_and_changes_no_bit(tmp_path, architecture, attention_bits, fused):
    if architecture == "glm4_moe":
        model = write(tmp_path / "model", architecture, first_k_dense_replace=0, routed_scaling_factor=2.5)
    else:
        model = write_model(tmp_path / "model", architecture)
    options = {"attention_bits": attention_bits}
    with w4a8_engine(model, options, dtype="bfloat16", compilation_config=COMPILED) as llm:
        together, counts = zip(*(run(llm, tokens) for tokens in (SOME, MANY)), strict=True)
        assert list(counts) == fused
        for method in methods_of(model_of(llm)):
            method.next_norm = None
        for tokens, logprobs in zip((SOME, MANY), together, strict=True):
            assert torch.equal(prompt_logprobs(llm, tokens), logprobs)
    with w4a8_engine(model, options, dtype="bfloat16") as llm:
        eager, count = run(llm, MANY)
    assert count == 0 and distance(together[1], eager) < 0.05


@pytest.mark.cpu_mode
def test_the_sum_quantizes_for_attention_in_block_fp8(tmp_path):
    model, _ = FP8_FORMATS["block"].write(write_model(tmp_path / "float", "qwen3_moe"), tmp_path)
    with w4a8_engine(model, compilation_config=COMPILED) as llm:
        compiled, count = run(llm, SOME)
        assert report(model_of(llm)).layers["attention"] == {"block FP8 x FP8 on vLLM's fp8": 4}
    with w4a8_engine(model) as llm:
        assert count == 1 and distance(compiled, prompt_logprobs(llm, SOME)) < 1e-3


@pytest.mark.cpu_mode
def test_granites_multiplier_keeps_them_apart(tmp_path):
    with w4a8_engine(write_model(tmp_path / "model", "granitemoe"), compilation_config=COMPILED) as llm:
        assert run(llm, SOME)[1] == 0
        assert report(model_of(llm)).moe_hand_overs > 2


@pytest.mark.cpu_mode
def test_an_output_that_eagle3_reads_stays_apart_and_the_users_pass_still_runs(tmp_path):
    folder, users = write_model(tmp_path / "model", "qwen3_moe", num_hidden_layers=3), CountsMoEOps()
    compilation = CompilationConfig(**COMPILED, inductor_compile_config={PASS_KEY: users})
    with model_context(folder, enforce_eager=False, compilation_config=compilation) as config:
        model, ids = get_model(vllm_config=config), torch.tensor(SOME)
        model.set_aux_hidden_state_layers((1,))
        for _ in "loads", "fuses":
            with set_forward_context(None, config, num_tokens=len(ids)):
                _, read = model(ids, torch.arange(len(ids)))
    torch.compiler.reset()
    fused = [layer.mlp.experts.routed_experts.quant_method.next_norm.calls for layer in model.model.layers]
    assert len(read) == 1 and fused == [0, 1, 0]
    assert CountsMoEOps.seen == 3


class CountsMoEOps(InductorPass):
    seen = 0

    def __call__(self, graph):
        CountsMoEOps.seen += len(
            graph.find_nodes(op="call_function", target=torch.ops.w4a8.moe_forward.default)
        )

    def uuid(self):
        return f"{id(self)}"


@pytest.mark.cpu_mode
def test_the_compile_key_covers_our_pass_and_the_users(tmp_path):
    model, passes, keys = write_model(tmp_path, "qwen3_moe"), [CountsMoEOps(), CountsMoEOps()], set()
    for given in {}, *({PASS_KEY: users} for users in passes):
        compilation = CompilationConfig(**COMPILED, inductor_compile_config=given)
        config = engine_config(model, enforce_eager=False, compilation_config=compilation)
        keys.add(repr(config.compilation_config.compile_factors()))
        for _ in "target", "draft":
            add_norm_pass(config)
            keys.add(repr(config.compilation_config.compile_factors()))
    assert len(keys) == 6


def norm(x, residual):
    return torch.ops.w4a8.norm_rows(x, residual, residual.new_ones(residual.shape[-1]), 1e-6, False, True)


# What a model does with the experts' outputs and the residual, and whether the pass may join the two ops.
USES = {
    "directly": (lambda outputs, residual: norm(outputs[0], residual), True),
    "through views": (lambda outputs, residual: norm(outputs[0].view(2, 3, 8).view(6, 8), residual), True),
    "in another shape": (lambda outputs, residual: norm(outputs[0].view(3, 16), residual.view(3, 16)), False),
    "scaled": (lambda outputs, residual: norm(outputs[0] * 2, residual), False),
    "returned too": (lambda outputs, residual: (norm(outputs[0], residual), outputs[0]), False),
    "a view read too": (lambda outputs, residual: (norm(x := outputs[0].view(6, 8), residual), x + 1), False),
    "as the residual": (lambda outputs, residual: norm(residual, outputs[0]), False),
    "as both": (lambda outputs, residual: norm(outputs[0], outputs[0]), False),
    "beside a shared expert's": (lambda outputs, residual: norm(outputs[1], residual), False),
}


@pytest.mark.cpu_mode
@pytest.mark.parametrize("name", USES)
def test_which_graphs_are_joined(name):
    use, joined = USES[name]

    def layers(x, residual):
        shared_input = x if "shared" in name else None
        outputs = torch.ops.w4a8.moe_forward(x, x, shared_input, None, False, x, x, x, None, LayerName("moe"))
        return use(outputs, residual)

    graph = make_fx(layers, tracing_mode="fake")(torch.ones(6, 8), torch.ones(6, 8)).graph
    NormPass(None)(graph)
    graph.lint()
    ours = {str(node.target) for node in graph.nodes if str(node.target).startswith("w4a8")}
    apart = {"w4a8.moe_forward.default", "w4a8.norm_rows.default"}
    assert ours == ({"w4a8.moe_and_norm.default"} if joined else apart)
