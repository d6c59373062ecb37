"""The hoist in models with shared experts, latent attention or a norm class of their own."""

from dataclasses import replace

import pytest
import torch
from vllm import ModelRegistry
from vllm.forward_context import set_forward_context
from vllm.model_executor.model_loader import get_model
from vllm.triton_utils import force_first_config

from tests.support.compressed import edit_checkpoint, read_tensors
from tests.support.engine import prompt_logprobs
from tests.support.formats import FORMATS
from tests.support.models import load_reference, random_tokens, reference_logprobs, write_model
from tests.support.plugin import (
    counted_quantizations,
    distance,
    layer_context,
    model_context,
    model_of,
    w4a8_engine,
)
from vllm_w4a8.model_patches.hoist import Unhoisted, engine_reason
from vllm_w4a8.options import Options
from vllm_w4a8.report import report

TOKENS = random_tokens(48)
TRACED = dict(compilation_config={"mode": 3, "backend": "eager", "custom_ops": ["none"]})
# In a pass of two layers: o_proj and a down_proj in each, and DeepSeek-V3's q_b_proj.
SEPARATE = {"deepseek_v3": 6, "glm4_moe_lite": 6, "minimax_m2": 2}
# Those that are hoisted. DeepSeek's and GLM's first layer is dense.
ROUTERS = {"deepseek_v2": 1, "deepseek_v3": 1, "glm4_moe": 1, "glm4_moe_lite": 1, "mistral": 0}

_EXPERTS = dict(num_experts_per_tok=2, moe_intermediate_size=128)
_SHARED = _EXPERTS | dict(num_experts=4, shared_expert_intermediate_size=128)
_GROUPED = _EXPERTS | dict(
    n_routed_experts=4, n_shared_experts=1, n_group=2, topk_group=1, first_k_dense_replace=1
)
_LATENT = dict(
    kv_lora_rank=64, qk_nope_head_dim=32, qk_rope_head_dim=32, v_head_dim=64, num_key_value_heads=4
)
_HYBRID = _SHARED | dict(head_dim=64, layer_types=["full_attention"] * 2)

ARCHITECTURES = {
    "qwen2_moe": _SHARED,
    "qwen3_next": _HYBRID,
    "qwen3_5_moe_text": _HYBRID,
    "deepseek_v2": _GROUPED | _LATENT | dict(q_lora_rank=None, n_group=1),
    "deepseek_v3": _GROUPED | _LATENT | dict(q_lora_rank=64, topk_method="noaux_tc", scoring_func="sigmoid"),
    "glm4_moe": _GROUPED | dict(head_dim=64),
    "glm4_moe_lite": _GROUPED | _LATENT | dict(q_lora_rank=64, topk_method="noaux_tc"),
    "minimax_m2": dict(
        head_dim=64,
        num_local_experts=4,
        num_experts_per_tok=2,
        rotary_dim=64,
        scoring_func="sigmoid",
        use_routing_bias=True,
    ),
    "mistral": {},
}


def write(directory, architecture, **overrides):
    model = write_model(directory, architecture, **(ARCHITECTURES[architecture] | overrides))
    if not architecture.startswith("qwen3"):
        return model
    # Their norms multiply by 1 + weight.
    norms = {key: tensor - 1 for key, tensor in read_tensors(model).items() if key.endswith("norm.weight")}
    return edit_checkpoint(model, model, {key: w for key, w in norms.items() if "linear_attn" not in key})


@pytest.fixture(autouse=True)
def plain_attention(monkeypatch):
    monkeypatch.setenv("VLLM_MLA_DISABLE", "1")


def run(model, options=None, **arguments):
    with w4a8_engine(model, options, **arguments) as llm:
        with counted_quantizations() as counts:
            logprobs = prompt_logprobs(llm, TOKENS)
        return logprobs, counts, report(model_of(llm))


@pytest.mark.cpu_mode
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_quantized_checkpoint_is_served_hoisted(tmp_path, architecture):
    model, twin = FORMATS["awq"].write(write(tmp_path / "float", architecture), tmp_path)
    logprobs, counts, summary = run(model)
    assert distance(logprobs, reference_logprobs(load_reference(twin), TOKENS)) < 0.03
    assert (summary.norms_hoisted, counts["fused"], counts["separate"]) == (
        4,
        4,
        SEPARATE.get(architecture, 4),
    )
    assert summary.moe_hand_overs == summary.moe_calls >= (architecture != "mistral")
    assert summary.routers_hoisted == counts["routed"] == ROUTERS.get(architecture, 2)


@pytest.mark.cpu_mode
@pytest.mark.parametrize(
    "architecture",
    [name if name == "deepseek_v2" else pytest.param(name, marks=pytest.mark.slow) for name in ARCHITECTURES],
)
def test_compiled_and_hoisted_equals_eager_and_unhoisted(tmp_path, architecture):
    model = write(tmp_path, architecture)
    traced, counts, _ = run(model, **TRACED)
    assert (counts["fused"], counts["separate"]) == (4, SEPARATE.get(architecture, 4))
    torch.testing.assert_close(traced, run(model, {"hoist": False})[0], atol=1e-5, rtol=0)


@pytest.mark.cpu_mode
@pytest.mark.parametrize("architecture", ["glm4_moe", "deepseek_v2"])
def test_a_pre_quant_scale_reaches_only_its_own_layer(tmp_path, architecture):
    """Shared experts, and the two readers of DeepSeek's first norm, have vectors of their own."""
    model, twin = FORMATS["modelopt"].write(write(tmp_path / "float", architecture), tmp_path)
    logprobs, _, summary = run(model, {"activations": "int8"})
    assert summary.norms_hoisted == 4
    assert distance(logprobs, reference_logprobs(load_reference(twin), TOKENS)) < 0.03


@pytest.mark.cpu_mode
def test_norms_that_vllm_fuses_with_an_all_reduce_are_left_to_it(tmp_path):
    with layer_context(write_model(tmp_path, "qwen3"), enforce_eager=False, **TRACED) as config:
        config.compilation_config.pass_config.fuse_allreduce_rms = True
        assert engine_reason(config, Options()) is None
        config.parallel_config.tensor_parallel_size = 2
        assert engine_reason(config, Options()) is Unhoisted.COMPILED_ALL_REDUCE
        assert engine_reason(config, Options(hoist=True)) is None


def qwen3_5s_cuda_code(directory, options=None):
    """A CPU cannot run that model, but it can load it and call a layer's steps as the layer does."""
    ModelRegistry.register_model(
        "CudaQwen3_5MoeForCausalLM", "vllm.models.qwen3_5.nvidia.model:Qwen3_5MoeForCausalLM"
    )
    names = dict(hf_overrides={"architectures": ["CudaQwen3_5MoeForCausalLM"]})
    return model_context(write(directory, "qwen3_5_moe_text"), options, **names)


@pytest.mark.cpu_mode
def test_qwen3_5s_cuda_code_gets_floats_for_unquantized_attention(tmp_path):
    with qwen3_5s_cuda_code(tmp_path, {"attention_bits": 16}) as config:
        layer, (x, residual) = get_model(vllm_config=config).model.layers[0], torch.randn(2, 5, 256)
        norm = layer.input_layernorm
        for given, expected in (None, x), (residual, x + residual):
            with counted_quantizations() as counts:
                quantized, plain, total = norm.forward_fused(x, given, layer.self_attn.qkv_proj, write_y=True)
            assert counts == {"unquantized": 1} and quantized is None and torch.equal(total, expected)
            unit = torch.nn.functional.rms_norm(expected, (256,), eps=norm.variance_epsilon)
            torch.testing.assert_close(plain, unit * (1 + norm.weight))


@pytest.mark.cpu_mode
def test_the_norms_of_qwen3_5s_cuda_code_hand_over(tmp_path):
    with qwen3_5s_cuda_code(tmp_path) as config:
        model = get_model(vllm_config=config)
        layer, (x, residual) = model.model.layers[0], torch.randn(2, 5, 256)
        first, second, qkv = layer.input_layernorm, layer.post_attention_layernorm, layer.self_attn.qkv_proj
        assert type(first).__name__ == "Qwen3_5RMSNorm"
        unit = torch.nn.functional.rms_norm(x + residual, (256,), eps=first.variance_epsilon)

        quantized, plain, total = first.forward_fused(x, residual, qkv, write_y=False)
        assert plain is None and torch.equal(total, x + residual)
        torch.testing.assert_close(qkv(quantized)[0], qkv(unit * (1 + first.weight))[0])

        quantized, plain, _ = second.forward_fused(x, residual, None)
        assert quantized is None
        outputs = []
        for normed in plain, unit * (1 + second.weight):
            with set_forward_context(None, config, num_tokens=5):
                outputs.append(layer.mlp(normed))
        torch.testing.assert_close(*outputs)
    assert (report(model).moe_calls, report(model).moe_hand_overs) == (2, 1)


def gap_from_floats(logprobs, twin):
    gap = distance(logprobs, reference_logprobs(load_reference(twin), TOKENS))
    print(f"from float32: {gap:.4f}")
    return gap


@pytest.mark.gpu
def test_qwen3_5_on_cuda(tmp_path):
    """Its own norm class, and linear attention, whose large projections are INT4 too."""
    force_first_config.install()  # tuning linear attention's kernels takes minutes
    sizes = dict(linear_num_key_heads=2, linear_num_value_heads=4)
    layers = ["linear_attention", "full_attention"]
    source = write(tmp_path / "float", "qwen3_5_moe_text", layer_types=layers, **sizes)
    model, twin = replace(FORMATS["awq"], targets=r"(_proj|_qkv|_z)$").write(source, tmp_path)
    without_flashinfer = {"gdn_prefill_backend": "triton"}
    logprobs, counts, summary = run(model, dtype="bfloat16", additional_config=without_flashinfer)
    assert gap_from_floats(logprobs, twin) < 0.05
    assert (summary.norms_hoisted, counts["fused"], counts["separate"]) == (4, 4, 4)
    assert summary.moe_hand_overs == summary.moe_calls > 0


@pytest.mark.gpu
def test_deepseeks_latent_attention_on_cuda(tmp_path, monkeypatch):
    monkeypatch.delenv("VLLM_MLA_DISABLE")
    sizes = dict(kv_lora_rank=512, qk_nope_head_dim=128, qk_rope_head_dim=64, v_head_dim=128)
    source = write(tmp_path / "float", "deepseek_v3", num_attention_heads=16, num_key_value_heads=16, **sizes)
    model, twin = FORMATS["awq"].write(source, tmp_path)
    logprobs, counts, summary = run(model, dtype="bfloat16")
    assert gap_from_floats(logprobs, twin) < 0.05
    assert (summary.norms_hoisted, counts["separate"]) == (4, SEPARATE["deepseek_v3"])
