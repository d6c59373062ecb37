"""Whole runs on tiny models, read back by compressed-tensors, transformers and vLLM."""

import json
import re

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoTokenizer

from eval.decompress import float_tensors
from eval.quantizer.nvfp4_nearest import round_to_nearest
from tests.model_patches.test_architectures import ARCHITECTURES
from tests.support.compressed import config_of
from tests.support.engine import engine, prompt_logprobs
from tests.support.kernels import round_trip
from tests.support.models import load_reference, reference_logprobs
from tests.support.plugin import distance, layer_context, load_model, model_of, w4a8_engine
from tests.support.quantizer import (
    DEVICE,
    TEMPLATE,
    float_model,
    run,
    tensors_of,
    text_tokens,
    windows_for,
    with_outliers,
    write_source,
)
from vllm_w4a8.architectures import NAMINGS
from vllm_w4a8.quantize.model import Model
from vllm_w4a8.quantize.output import Workspace
from vllm_w4a8.quantize.source import Source
from vllm_w4a8.quantize.static_inputs import smooth_norm
from vllm_w4a8.report import report

PROMPT = text_tokens(96, seed=1)


def logprobs(model):
    return reference_logprobs(model, PROMPT)


def quantized_leaves(out):
    """The quantized modules' names, without their layer and expert."""
    names = (key.removesuffix(".weight_packed") for key in tensors_of(out) if key.endswith("_packed"))
    return {re.sub(r"^.*layers\.\d+\.|\d+\.", "", name) for name in names}


def rounded_to_nearest(source, quantized):
    """The source model, with plain rounding of the parameters that `quantized` changed."""
    model = load_reference(source)
    for ours, theirs in zip(model.parameters(), quantized.parameters(), strict=True):
        if not torch.equal(ours, theirs):
            ours.data = round_trip(ours.data)
    return model


def rewrite(model, tensors):
    save_file(tensors, model / "model.safetensors", {"format": "pt"})


@pytest.mark.parametrize("architecture", NAMINGS)
@torch.no_grad()
def test_streamed_layers_compute_what_transformers_does(tmp_path, architecture):
    source = write_source(tmp_path, architecture)
    model, reference, windows = (
        Model(Source(str(source)), torch.device("cpu")),
        load_reference(source),
        torch.tensor([PROMPT, PROMPT[::-1]]),
    )
    hidden = model.embed(windows, windows[:, 5:6])
    for index in range(2):
        layer = model.load(index, hidden)
        for norm in "input_layernorm", "post_attention_layernorm":  # smoothing must change nothing
            if hasattr(layer.module, "self_attn") or norm != "input_layernorm":
                peaks = torch.logspace(0, 4, 256)
                smooth_norm(layer.module, norm, peaks, model.architecture.norm_offset, torch.bfloat16)
        layer.advance()
    groups = (reference.model(ids).last_hidden_state.flatten(0, 1) for ids in (windows, windows[:, 5:6]))
    expected = torch.cat(list(groups))
    torch.testing.assert_close(reference.model.norm(hidden), expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("architecture", NAMINGS)
def test_it_beats_rounding_to_nearest(tmp_path, architecture):
    source = write_source(tmp_path, architecture)
    summary = run(source, tmp_path / "out")
    dense = architecture in ("llama", "qwen3")
    leaves = quantized_leaves(tmp_path / "out")
    assert len(leaves) == 3 and all(("mlp." if dense else ".experts.") in leaf for leaf in leaves)
    assert all(0 < module["error"] < 0.02 for module in summary["modules"])
    ours, expected = float_model(tmp_path / "out"), logprobs(load_reference(source))
    nearest = distance(logprobs(rounded_to_nearest(source, ours)), expected)
    assert 0 < distance(logprobs(ours), expected) < 0.85 * nearest


@pytest.mark.parametrize("architecture", ["granitemoe", "deepseek_v3", "qwen3_5_moe_text"])
@torch.no_grad()
def test_later_layers_calibrate_on_what_the_checkpoint_computes(tmp_path, monkeypatch, architecture):
    source, states = write_source(tmp_path, architecture), []
    monkeypatch.setattr(
        Workspace, "save_state", lambda self, hidden, layers: states.append(hidden.cpu().float())
    )
    run(source, tmp_path / "out", layers="all")
    windows = windows_for(source)
    bodies = float_model(tmp_path / "out").model, load_reference(source).model
    outputs = [body(windows).last_hidden_state.flatten(0, 1) for body in bodies]
    # Far less than quantizing changes. A GPU computes the layers in BF16, and the CPU in float32.
    bound = distance(*outputs) * (0.4 if DEVICE.type == "cuda" else 0.1)
    for hidden, body, expected in zip(states[-1], bodies, outputs, strict=True):
        assert distance(body.norm(hidden[:960]), expected) < bound


def test_correcting_for_earlier_errors_helps_on_other_text(tmp_path, monkeypatch):
    source = write_source(tmp_path, "mixtral", num_experts_per_tok=4)
    run(source, tmp_path / "corrected", layers="all")
    monkeypatch.setattr("vllm_w4a8.quantize.experts._CORRECTION", 0)
    run(source, tmp_path / "plain", layers="all")
    expected = logprobs(load_reference(source))
    corrected, plain = (
        distance(logprobs(float_model(tmp_path / n)), expected) for n in ("corrected", "plain")
    )
    assert corrected < 0.97 * plain


def test_an_attention_sink_does_not_crowd_out_the_other_tokens(tmp_path, monkeypatch):
    source = write_source(tmp_path, "mixtral", num_experts_per_tok=4, num_hidden_layers=1)
    tensors = tensors_of(source)
    tensors["model.embed_tokens.weight"][:, 0] = 0
    tensors["model.embed_tokens.weight"][3] = torch.eye(256)[0]  # only this token has channel 0
    for key, tensor in tensors.items():
        if "o_proj" in key:
            tensor.zero_()
        elif re.search(r"\.w[13]\.", key):  # which makes a massive intermediate
            tensor[0] = 8 * torch.eye(256)[0]
    rewrite(source, tensors)
    run(source, tmp_path / "limited")
    monkeypatch.setattr("vllm_w4a8.quantize.experts._LARGEST_STATE", torch.inf)
    run(source, tmp_path / "plain")
    others = [token for token in PROMPT if token != 3]
    expected = reference_logprobs(load_reference(source), others)
    limited, plain = (
        distance(reference_logprobs(float_model(tmp_path / n), others), expected)
        for n in ("limited", "plain")
    )
    assert limited < 0.6 * plain


@pytest.mark.parametrize(
    "architecture, settings",
    [
        ("granitemoe", {}),
        ("mixtral", dict(static_inputs="fp8", group_size=128, symmetric=True)),
        ("qwen3_moe", dict(static_inputs="int8", layers="all")),
    ],
)
def test_the_plugin_serves_it(tmp_path, architecture, settings):
    source, out = write_source(tmp_path, architecture), tmp_path / "out"
    run(source, out, **settings)
    with w4a8_engine(out) as llm:
        served, (summary,) = prompt_logprobs(llm, PROMPT), llm.apply_model(report)
    assert ("static" in str(summary)) == ("static_inputs" in settings) and "exact" not in str(summary)
    assert ("static, then per token" in str(summary)) == (settings.get("static_inputs") == "int8")
    assert distance(served, logprobs(float_model(out))) < 0.05
    assert AutoTokenizer.from_pretrained(out).chat_template == TEMPLATE


@pytest.mark.parametrize("weights", ["int4", "nvfp4"])
def test_with_8_bit_attention_it_holds_and_runs_what_rounding_on_load_does(tmp_path, weights):
    source, out = write_source(tmp_path, "glm4_moe", **ARCHITECTURES["glm4_moe"]), tmp_path / "out"
    run(source, out, attention_bits=8, weights=weights)
    assert {"self_attn.o_proj", "mlp.shared_experts.down_proj"} < quantized_leaves(out)
    with w4a8_engine(out) as llm:
        served, ours = prompt_logprobs(llm, PROMPT), report(model_of(llm))
    on_load = report(load_model(source))
    assert distance(served, logprobs(float_model(out))) < 0.05
    for kind in "attention", "shared experts":
        assert ours.layers[kind] == on_load.layers[kind] and next(iter(ours.layers[kind])).startswith("INT8")
    assert weights == "nvfp4" or ours.bytes_held == on_load.bytes_held


def test_smoothing_rescues_static_int8(tmp_path):
    source = with_outliers(write_source(tmp_path, "qwen3_moe"))
    run(source, tmp_path / "int8", static_inputs="int8")
    run(source, tmp_path / "fp8", static_inputs="fp8")
    key = "model.layers.0.mlp.experts.0.gate_proj.input_scale"
    smoothed, plain = tensors_of(tmp_path / "int8")[key] * 127, tensors_of(tmp_path / "fp8")[key] * 112
    assert smoothed < plain / 4
    scaled = {key.split(".")[-2] for key in tensors_of(tmp_path / "int8") if key.endswith("input_scale")}
    assert scaled == {"gate_proj", "up_proj"}
    assert distance(logprobs(float_model(tmp_path / "int8")), logprobs(load_reference(source))) < 0.15


def test_static_fp8_only_adds_scales(tmp_path):
    source = write_source(tmp_path, "olmoe")
    run(source, tmp_path / "dynamic")
    run(source, tmp_path / "static", static_inputs="fp8")
    dynamic, static = tensors_of(tmp_path / "dynamic"), tensors_of(tmp_path / "static")
    assert all(torch.equal(tensor, static[key]) for key, tensor in dynamic.items())
    assert [key.endswith("input_scale") for key in static.keys() - dynamic.keys()] == [True] * 48


def test_nvfp4_decompresses_and_beats_rounding_to_nearest(tmp_path):
    source, out = write_source(tmp_path, "qwen3_moe"), tmp_path / "out"
    run(source, out, weights="nvfp4")
    tensors, expert = tensors_of(out), "model.layers.1.mlp.experts.3"
    assert tensors[f"{expert}.up_proj.weight_scale"].dtype == torch.float8_e4m3fn
    assert (
        tensors[f"{expert}.up_proj.weight_global_scale"] == tensors[f"{expert}.gate_proj.weight_global_scale"]
    )
    round_to_nearest(source, out, tmp_path / "nearest")
    expected = logprobs(load_reference(source))
    ours, nearest = (distance(logprobs(float_model(path)), expected) for path in (out, tmp_path / "nearest"))
    assert 0 < ours < 0.85 * nearest


@pytest.mark.cpu_mode
def test_the_plugin_serves_the_nvfp4_output(tmp_path):
    run(write_source(tmp_path, "qwen3_moe"), out := tmp_path / "out", weights="nvfp4")
    with w4a8_engine(out) as llm:
        assert distance(prompt_logprobs(llm, PROMPT), logprobs(float_model(out))) < 0.03
        (runs,) = report(model_of(llm)).layers["routed experts"]
    assert runs.startswith("NVFP4 x INT8")


@pytest.mark.parametrize("weights, form", [("int4", "pack-quantized"), ("nvfp4", "nvfp4-pack-quantized")])
def test_stock_vllm_reads_the_config(tmp_path, weights, form):
    from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import (
        CompressedTensorsConfig,
    )

    source, out = write_source(tmp_path, "mixtral"), tmp_path / "out"
    run(source, out, weights=weights, attention_bits=8)
    with layer_context(source):
        config = CompressedTensorsConfig.from_config(config_of(out)["quantization_config"])
    layer, prefix = torch.nn.Linear(1, 1), "model.layers.1."
    scheme = config.get_scheme_dict(layer, prefix + "block_sparse_moe.experts.0.w3")
    assert scheme["weights"].num_bits == 4 and scheme["input_activations"] is None
    assert scheme["format"] == form
    assert config.get_scheme_dict(layer, prefix + "self_attn.q_proj")["weights"].num_bits == 8
    assert config.get_scheme_dict(layer, prefix + "block_sparse_moe.gate") is None


@pytest.mark.gpu
@pytest.mark.parametrize("weights", ["int4", "nvfp4"])
def test_stock_vllm_serves_it(tmp_path, weights):
    run(write_source(tmp_path, "qwen3_moe"), tmp_path / "out", weights=weights)
    with engine(tmp_path / "out") as llm:
        assert distance(prompt_logprobs(llm, PROMPT), logprobs(float_model(tmp_path / "out"))) < 0.05


def test_all_layers_leaves_routers_and_what_vllm_reads_itself(tmp_path):
    run(write_source(tmp_path, "deepseek_v3"), tmp_path / "out", layers="all")
    mlps = {
        f"{m}.{p}_proj" for m in ("mlp", "mlp.experts", "mlp.shared_experts") for p in ("gate", "up", "down")
    }
    attention = {f"self_attn.{p}" for p in ("q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj")}
    assert quantized_leaves(tmp_path / "out") == mlps | attention


def test_a_multimodal_checkpoint_with_stacked_experts_and_a_draft_layer(tmp_path):
    source = write_source(tmp_path, "qwen3_5_moe_text")
    run(source, tmp_path / "plain")
    stacked = {key: tensor.bfloat16() for key, tensor in load_reference(source).state_dict().items()}
    extra = {
        "model.visual.blocks.0.mlp.weight": torch.rand(4, 4),
        "mtp.layers.0.mlp.experts.down_proj": torch.rand(2, 4, 4),
    }

    def renamed(tensors):
        return {re.sub(r"^model\.(?!language)", "model.language_model.", k): t for k, t in tensors.items()}

    rewrite(source, renamed(stacked) | extra)
    (source / "config.json").write_text(
        json.dumps({"model_type": "qwen3_5_moe", "text_config": config_of(source)})
    )
    run(source, tmp_path / "out")
    written, expected = tensors_of(tmp_path / "out"), renamed(tensors_of(tmp_path / "plain")) | extra
    assert written.keys() == expected.keys() and all(torch.equal(written[k], expected[k]) for k in written)
    assert r"re:mtp\.layers\.0\..*" in config_of(tmp_path / "out")["quantization_config"]["ignore"]


@pytest.mark.parametrize("static", [None, "int8"])
def test_experts_with_few_tokens_or_none_are_counted(tmp_path, static):
    source = write_source(tmp_path, "qwen3_moe", num_experts=16)
    totals = run(source, tmp_path / "out", samples=1, length=3, static_inputs=static)["totals"]
    assert totals["experts_without_tokens"] >= 20 and totals["failed_factorizations"] == 0
    assert totals["experts_without_tokens"] + totals["thin_experts"] == 32
    scales = [tensor for key, tensor in tensors_of(tmp_path / "out").items() if key.endswith("input_scale")]
    assert all(0 < scale < 1 for scale in scales)
    if not static:
        original = tensors_of(source)
        for key, tensor in (item for shard in float_tensors(tmp_path / "out") for item in shard.items()):
            assert (tensor - original[key]).norm() <= 0.2 * original[key].norm()


def test_a_partial_last_group(tmp_path):
    source = write_source(tmp_path, "llama", intermediate_size=160, dtype=torch.float16)
    assert run(source, tmp_path / "whole")["settings"]["group_size"] == 32
    with pytest.warns(UserWarning, match="groups of 128 do not divide"):
        run(source, tmp_path / "out", group_size=128)
    with w4a8_engine(tmp_path / "out") as llm:
        assert distance(prompt_logprobs(llm, PROMPT), logprobs(load_reference(source))) < 0.1
