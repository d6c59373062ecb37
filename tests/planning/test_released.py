"""Tiny models in the layouts that large ones are released in, through vLLM's own classes for them.

CPU mode lacks the attention of most. Those are loaded, and their MoE blocks held against transformers'.
"""

import json
import logging
import re
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass

import pytest
import torch
import vllm
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, Kimi_K25ImageProcessor
from vllm import ModelRegistry
from vllm.forward_context import set_forward_context
from vllm.model_executor.model_loader import get_model

from tests.model_patches.test_architectures import ARCHITECTURES
from tests.support import formats
from tests.support.compressed import edit_checkpoint, quantization_config, read_tensors, write_checkpoint
from tests.support.engine import prompt_logprobs
from tests.support.float_formats import E4M3, EXPERTS, FP4_FORMATS, FP8_FORMATS
from tests.support.kernels import round_trip
from tests.support.models import (
    load_reference,
    random_tokens,
    reference_logprobs,
    write_model,
    write_tokenizer,
)
from tests.support.plans import inspected
from tests.support.plugin import distance, model_context, model_of, w4a8_engine
from vllm_w4a8 import cpu
from vllm_w4a8.report import report

pytestmark = pytest.mark.cpu_mode
needs_0_36 = pytest.mark.skipif(
    vllm.__version__.startswith("0.35"),
    reason="it has no ungated experts on a CPU, and its transformers no Qwen4",
)

X = torch.randn(32, 256, generator=torch.Generator().manual_seed(0)).bfloat16()
FROM_FP8 = "INT4 (groups of 64, from FP8)"

_SPARSE_FP8 = FP8_FORMATS["block"].of(r"(?<!weights)_proj$|_mqa$|wq_b$|\.wk$")
_INT4 = formats.Format(quantization_config(group_size=32), formats.compressed, dict(size=32), EXPERTS)
_NVFP4 = FP4_FORMATS["modelopt-nvfp4"]

_MOE = dict(num_experts_per_tok=2, moe_intermediate_size=128)
_EYE = dict(num_hidden_layers=1, hidden_size=160, intermediate_size=128, num_attention_heads=2)
_V3 = _MOE | dict(n_routed_experts=4, n_group=1, topk_group=1, first_k_dense_replace=1, q_lora_rank=128)
_V3 |= dict(num_key_value_heads=4, topk_method="noaux_tc", scoring_func="sigmoid")
_V4 = _MOE | dict(n_routed_experts=4, num_attention_heads=16, num_key_value_heads=1, q_lora_rank=128)
_V4 |= dict(
    o_groups=2, o_lora_rank=128, mlp_layer_types=["hash_moe", "moe"], topk_method="noaux_tc", swiglu_limit=1.0
)
_K25 = _V3 | dict(around=dict(projection_hidden_size=160, tie_word_embeddings=False, vision_config=_EYE))
_M3 = dict(num_local_experts=4, num_experts_per_tok=2, head_dim=128, shared_intermediate_size=256)
_M3 |= dict(around=dict(projector_hidden_size=256, merged_hidden_size=1024, vision_config=_EYE))
_NEMOTRON = _MOE | dict(n_routed_experts=4, moe_shared_expert_intermediate_size=128, num_hidden_layers=4)
_NEMOTRON |= dict(layers_block_type=["linear_attention", "moe", "full_attention", "mlp"], mamba_num_heads=8)
_QWEN4 = _MOE | dict(num_experts=4, shared_expert_intermediate_size=128, output_gate_type="sigmoid")
_QWEN4 |= dict(layer_types=["linear_attention", "indexed_attention"], linear_num_value_heads=16)
_QWEN4 |= dict(
    around=dict(
        vision_config=dict(
            depth=1, hidden_size=64, num_heads=2, out_hidden_size=256, deepstack_visual_indexes=[]
        )
    )
)


def rewritten(model, tensors, **fields):
    config = json.loads((model / "config.json").read_text()) | fields
    return write_checkpoint(model.parent / "released", config, tensors)


def renamed(tensors, names):
    for old, new in names.items():
        tensors = {re.sub(old, new, key): tensor for key, tensor in tensors.items()}
    return tensors


def as_deepseek_v4(model):
    """Its other projections are FP8 with E8M0 scales, and its names are not transformers'."""
    form = FP8_FORMATS["block-e8m0"].of(r"attn\.w(q_a|q_b|kv|o_a|o_b)$|shared_experts")
    model, _ = form.write(model, model.parent / "second")
    names = {r"^model\.": "", r"hc_head\.hc": "hc_head", r"attn\.norm": "attn.kv_norm", "_tokens": ""}
    tensors = renamed(read_tensors(model), names)
    return rewritten(model, tensors, compress_ratios=[128, 128], num_hash_layers=1)


def as_kimi_k25(model):
    """Its class reads a processor even if it is to take no images. Its names are not transformers'."""
    tensors = renamed(
        read_tensors(model),
        {
            r"model\.blocks": "model.layers",
            r"^model\.": "",
            "^lm_head": "language_model.lm_head",
            "encoder.patch": "patch",
        },
    )
    model = rewritten(model, tensors, architectures=["KimiK25ForConditionalGeneration"])
    Kimi_K25ImageProcessor().save_pretrained(model)
    write_tokenizer(model)
    return model


@dataclass
class Release:
    model_type: str
    fields: dict
    form: formats.Format
    experts: str  # what they run
    hoisted: int = 0
    cuda_class: str | None = None  # where vLLM would take another on a CPU
    finish: Callable = lambda model: model


RELEASES = {
    "deepseek-v3.2": Release("deepseek_v32", _V3, _SPARSE_FP8, FROM_FP8, 4, "DeepseekV32ForCausalLM"),
    "deepseek-v4": Release("deepseek_v4", _V4, FP4_FORMATS["deepseek-v4"], "MXFP4", finish=as_deepseek_v4),
    "glm-5": Release("glm_moe_dsa", _V3, _SPARSE_FP8, FROM_FP8, 4),
    "kimi-k2.5": Release("kimi_k25", _K25, _INT4, "INT4 (groups of 32)", 1, finish=as_kimi_k25),
    "minimax-m3": Release("minimax_m3_vl", _M3, _NVFP4.of(EXPERTS), "NVFP4"),
    "nemotron-3": Release("nemotron_h", _NEMOTRON, _NVFP4.of(r"_proj$"), "NVFP4", 4),
    "qwen4": Release("qwen4_moe", _QWEN4, _NVFP4.of(EXPERTS), "NVFP4"),
}


def with_int4_experts(twin):
    rounded = {key: round_trip(t) for key, t in read_tensors(twin).items() if ".experts." in key}
    return edit_checkpoint(twin, twin, rounded)


def moe_block(model):
    (block,) = (
        m
        for name, m in model.named_modules()
        if re.search(r"layers\.1\.\w+$", name) and hasattr(m, "experts")
    )
    return block


@contextmanager
def loaded(model, **arguments):
    """Yield the model, ready for a pass over `X`."""
    arguments |= dict(dtype="bfloat16", enable_prefix_caching=False, language_model_only=True)
    with cpu.only_building(), model_context(model, **arguments) as config:
        built = get_model(vllm_config=config)
        with set_forward_context(None, config, num_tokens=len(X)):
            yield built


def assert_experts_run(layers, weights):
    found = {(runs.partition(" on ")[0], "own kernel" in runs) for runs in layers["routed experts"]}
    assert found == {(f"{weights} x INT8 (per token)", False)}


def error(output, expected):
    """Relative, of the median token."""
    return ((output - expected).norm(dim=-1) / expected.norm(dim=-1)).median().item()


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[needs_0_36] * (name in ("nemotron-3", "qwen4"))) for name in RELEASES]
)
def test_it_loads_and_its_moe_block_is_right(tmp_path, caplog, name):
    release, arguments = RELEASES[name], {}
    source = write_model(tmp_path / "float", release.model_type, **release.fields)
    model, twin = release.form.write(source, tmp_path)
    if release.experts == FROM_FP8:
        with_int4_experts(twin)
    auto = AutoModelForImageTextToText if "around" in release.fields else AutoModelForCausalLM
    expected = moe_block(auto.from_pretrained(twin, dtype=torch.float32))(X[None].float())[0]
    model = release.finish(model)
    if release.cuda_class:
        path = f"vllm.models.{release.model_type}.nvidia.model:{release.cuda_class}"
        ModelRegistry.register_model(f"Cuda{release.cuda_class}", path)
        arguments = dict(hf_overrides={"architectures": [f"Cuda{release.cuda_class}"]})
    with loaded(model, **arguments) as built:
        output, summary = moe_block(built)(X.clone()), report(built)
    if name == "qwen4":  # the next step of the layer adds them
        output = output.routed + output.shared_gate.sigmoid() * output.shared
    beside_fp8 = release.form.config["quant_method"] == "fp8"  # the shared expert's activations are then
    assert error(output, expected) < (0.06 if beside_fp8 else 0.03)
    assert_experts_run(summary.layers, release.experts)
    assert summary.norms_hoisted == release.hoisted
    assert not [
        r
        for r in caplog.records
        if r.funcName == "_load_param" and r.levelno >= logging.WARNING and "_proj" in r.args[0]
    ]
    foreseen = inspected(model, "--capability", 9.0, "--language-model-only")
    assert foreseen.serves, foreseen.problem


@needs_0_36
def test_qwen4s_ngram_table_stays_fp8(tmp_path):
    """Its shards share one scale."""
    fields = dict(ple_layer_ids=[1], ple_embed_dim=256, ngram_vocab_size_base=200, split_ngram_parts=2)
    source = write_model(tmp_path / "float", "qwen4_moe", **_QWEN4 | fields)
    model, _ = FP8_FORMATS["block"].of(EXPERTS).write(source, tmp_path)
    shards = {key: (t * 64).to(E4M3) for key, t in sorted(read_tensors(model).items()) if ".shard_" in key}
    scale = {min(shards).replace("shard_0.weight", "weight_scale"): torch.tensor([1 / 64])}
    model = rewritten(model, read_tensors(model) | shards | scale)
    with loaded(model, engram_config={"cpu_offload": False}) as built:
        (table,) = (module for name, module in built.named_modules() if name.endswith(".ngram_embedding"))
        assert_experts_run(report(built).layers, FROM_FP8)
    assert torch.equal(table.weight.view(torch.uint8), torch.cat(list(shards.values())).view(torch.uint8))
    assert table.weight_scale.item() == 1 / 64


def test_kimi_k3(tmp_path):
    """transformers has only its predecessor, without the latent around the experts and with SiLU."""
    fields = dict(num_experts=4, num_experts_per_token=4, moe_intermediate_size=128, num_key_value_heads=4)
    fields |= dict(layer_types=["full_attention"] * 2, mlp_layer_types=["sparse"] * 2, mla_use_nope=True)
    source, block = (
        write_model(tmp_path / "float", "kimi_linear", **fields),
        "model.layers.1.block_sparse_moe",
    )
    tensors = read_tensors(source)
    for name in (
        f"model.layers.{n}.block_sparse_moe.routed_expert_{way}_proj" for n in "01" for way in ("up", "down")
    ):
        tensors[f"{name}.weight"] = torch.randn(256, 256, generator=formats.seeded(name)).bfloat16() / 16
    fields = dict(hidden_act="situ", activation_situ_beta=0.5, activation_situ_linear_beta=1.0)
    fields |= dict(routed_expert_hidden_size=256)
    fields |= dict(linear_attn_config=dict(kda_layers=[], full_attn_layers=[1, 2]))
    model, twin = (
        FP4_FORMATS["compressed-mxfp4"].of(EXPERTS).write(rewritten(source, tensors, **fields), tmp_path)
    )
    floats = read_tensors(twin)

    def linear(x, name):
        return x.float() @ floats[f"{block}.{name}.weight"].T

    def mlp(x, prefix, gate, up, down):
        gate, up = linear(x, f"{prefix}.{gate}"), linear(x, f"{prefix}.{up}")
        return linear(0.5 * (gate / 0.5).tanh() * gate.sigmoid() * up.tanh(), f"{prefix}.{down}")

    latent, scores = linear(X, "routed_expert_down_proj"), linear(X, "gate").sigmoid()
    weights = 2.446 * scores / scores.sum(-1, keepdim=True)
    routed = sum(weights[:, [e]] * mlp(latent, f"experts.{e}", "w1", "w3", "w2") for e in range(4))
    expected = linear(routed, "routed_expert_up_proj") + mlp(
        X, "shared_experts", "gate_proj", "up_proj", "down_proj"
    )
    with loaded(model) as built:
        assert error(moe_block(built)(X.clone()), expected) < 0.03
    # With two ranks, vLLM pads each one's 64 columns to 256.
    foreseen = inspected(model, "--capability", 9.0, "-tp", 2)
    assert foreseen.serves, foreseen.problem
    assert_experts_run(foreseen.summary, "MXFP4")


def served(model, twin, tolerance):
    """Checks the output, and that the two norms of each layer hand over. Returns the summary."""
    tokens = random_tokens(48)
    expected = reference_logprobs(load_reference(twin), tokens)
    with w4a8_engine(model) as llm:
        logprobs, summary = prompt_logprobs(llm, tokens), report(model_of(llm))
    assert distance(logprobs, expected) < tolerance
    assert summary.norms_hoisted == 4 and summary.moe_hand_overs == summary.moe_calls > 0
    return summary


@needs_0_36
def test_nemotron_without_mamba_runs_whole(tmp_path):
    fields = _NEMOTRON | dict(
        layers_block_type=["full_attention", "moe", "full_attention", "mlp"], head_dim=64
    )
    model, twin = _NVFP4.of(r"_proj$").write(
        write_model(tmp_path / "float", "nemotron_h", **fields), tmp_path
    )
    with cpu.only_building():  # CPU mode would refuse it for its class
        summary = served(model, twin, 0.03)
    assert_experts_run(summary.layers, "NVFP4")
    assert summary.routers_hoisted == 1


def as_mistral_large_3(model):
    names = {
        r"^model\.": "",
        "embed_tokens": "tok_embeddings",
        "lm_head": "output",
        "weight_scale_inv": "weight_scale",
    }
    names |= {
        "input_layernorm": "attention_norm",
        "post_attention_layernorm": "ffn_norm",
        "_a_layernorm": "_a_norm",
    }
    names |= {
        r"self_attn\.(\w+)_proj": r"attention.w\1",
        "self_attn": "attention",
        r"mlp\.(?=\w+_proj)": "feed_forward.",
    }
    names |= {r"mlp\.": "", "gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}
    weights = dict(type="float", num_bits=8, strategy="block", block_structure=[128, 128])
    inputs = dict(type="float", num_bits=8, strategy="group", group_size=128, dynamic=True)
    groups = {"all": dict(targets=["Linear"], weights=weights, input_activations=inputs)}
    config = dict(quant_method="compressed-tensors", format="float-quantized", config_groups=groups)
    fields = dict(architectures=["MistralLarge3ForCausalLM"], quantization_config=config)
    return rewritten(model, renamed(read_tensors(model), names), **fields)


@pytest.mark.parametrize("name", ["minimax-m2", "mistral-large-3"])
def test_a_block_fp8_release_runs_whole(tmp_path, monkeypatch, name):
    monkeypatch.setenv("VLLM_MLA_DISABLE", "1")
    if name == "minimax-m2":
        source = write_model(tmp_path / "float", "minimax_m2", **ARCHITECTURES["minimax_m2"])
    else:
        source = write_model(
            tmp_path / "float",
            "deepseek_v2",
            **ARCHITECTURES["deepseek_v2"] | dict(q_lora_rank=128, kv_lora_rank=128),
        )
    model, twin = FP8_FORMATS["block"].of(r"_proj$|_mqa$|\.w\d$").write(source, tmp_path)
    summary = served(
        model if name == "minimax-m2" else as_mistral_large_3(model), with_int4_experts(twin), 0.07
    )
    assert_experts_run(summary.layers, FROM_FP8)
