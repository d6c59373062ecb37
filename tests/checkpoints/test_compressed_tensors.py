"""compressed-tensors checkpoints, against a float model of the weights that they hold."""

import re

import pytest
import torch

from tests.support.compressed import (
    FP8_PER_TOKEN,
    FP8_STATIC,
    INT8_PER_TOKEN,
    INT8_STATIC,
    quantization_config,
    read_tensors,
    write_compressed,
)
from tests.support.engine import prompt_logprobs
from tests.support.models import load_reference, random_tokens, reference_logprobs, write_model
from tests.support.plans import linear_info, scheme_for
from tests.support.plugin import distance, load_model, w4a8_engine
from vllm_w4a8.checkpoints.checkpoint import Checkpoint
from vllm_w4a8.options import Options
from vllm_w4a8.planning.plan import Request, make_plan
from vllm_w4a8.planning.survey import Survey
from vllm_w4a8.report import report

TOKENS = random_tokens(48)
PARTIAL_GROUPS = dict(hidden_size=192, head_dim=64, intermediate_size=320)


def serve(tmp_path, architecture, config, options=None, skip=None, **overrides):
    """The engine's distance from the float twin, and its report."""
    source = write_model(tmp_path / "float", architecture, **overrides)
    model = write_compressed(source, tmp_path / "model", config, skip=skip, twin=tmp_path / "twin")
    with w4a8_engine(model, options) as llm:
        logprobs, (summary,) = prompt_logprobs(llm, TOKENS), llm.apply_model(report)
    gap = distance(logprobs, reference_logprobs(load_reference(tmp_path / "twin"), TOKENS))
    return gap, summary


@pytest.mark.cpu_mode
@pytest.mark.parametrize(
    ("architecture", "overrides", "config", "runs", "tolerance"),
    [
        ("qwen3_moe", {}, {}, "(groups of 128) x INT8 (per token)", 0.03),
        ("llama", PARTIAL_GROUPS, dict(inputs=INT8_PER_TOKEN), "(groups of 128) x INT8 (per token)", 0.03),
        ("mixtral", PARTIAL_GROUPS, dict(inputs=FP8_STATIC), "(groups of 128) x FP8 (static)", 0.06),
        (
            "qwen3_moe",
            {},
            dict(inputs=INT8_STATIC, packed=False, symmetric=False),
            "(groups of 128) x INT8 (static)",
            0.06,
        ),
        ("olmoe", {}, dict(group_size=32, symmetric=False), "(groups of 32) x INT8 (per token)", 0.03),
        ("qwen3", {}, dict(group_size=None, inputs=FP8_PER_TOKEN), "(per channel) x FP8 (per token)", 0.06),
    ],
    ids=["w4a16", "partial-groups", "static-fp8", "static-int8-unpacked", "zero-points", "per-channel-fp8"],
)
def test_the_engine_serves_the_stored_weights(tmp_path, architecture, overrides, config, runs, tolerance):
    gap, summary = serve(tmp_path, architecture, quantization_config(**config), **overrides)
    assert gap < tolerance
    for kind in summary.layers.keys() - {"routers"}:
        (described,) = summary.layers[kind]
        assert described.startswith(f"INT4 {runs}")


@pytest.mark.cpu_mode
def test_targets_and_ignore_leave_layers_unquantized(tmp_path):
    targets = [r"re:.*experts\.\d+\.w\d$", r"re:.*self_attn\.[qkv]_proj$"]
    ignore = [
        r"re:model\.layers\.0\.block_sparse_moe",
        *(f"model.layers.1.self_attn.{p}_proj" for p in "qkv"),
    ]
    config = quantization_config(targets=targets, ignore=ignore)
    gap, summary = serve(tmp_path, "mixtral", config, skip=r"o_proj|0\.block_sparse_moe|1\.self_attn")
    assert gap < 0.03
    assert summary.layers["attention"]["unquantized"] == 3
    assert summary.layers["routed experts"]["unquantized"] == 1
    assert summary.norms_hoisted == 2


@pytest.mark.cpu_mode
def test_another_activation_type_drops_the_static_scales(tmp_path):
    config = quantization_config(inputs=FP8_STATIC)
    gap, summary = serve(tmp_path, "qwen3_moe", config, {"activations": "int8"})
    assert gap < 0.03
    assert summary.layers["attention"] == {"INT4 (groups of 128) x INT8 (per token) on reference": 4}


@pytest.mark.cpu_mode
def test_projections_with_one_input_take_their_widest_static_scale(tmp_path):
    source = write_model(tmp_path / "float", "qwen3_moe")
    model = write_compressed(source, tmp_path / "model", quantization_config(inputs=INT8_STATIC))
    layer, stored = load_model(model).model.layers[0], read_tensors(model)

    def scales(pattern):
        return torch.cat(
            [stored[key] for key in sorted(stored) if re.search(rf"s\.0\.{pattern}\.input", key)]
        )

    experts = layer.mlp.experts.routed_experts
    assert layer.self_attn.qkv_proj.input_scale == scales("self_attn.[qkv]_proj").max()
    assert experts.w13_input_scale == scales("mlp.*(gate|up)_proj").max()
    assert torch.equal(experts.w2_expert_input_scales, scales("mlp.*down_proj"))


def changed(weights=None, group=None, **top):
    config = quantization_config() | top
    for entry in config["config_groups"].values():
        entry["weights"] |= weights or {}
        entry |= group or {}
    return config


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (changed(dict(group_size=48)), "group_size 48"),
        (changed(dict(strategy="tensor", group_size=None)), "weight strategy 'tensor'"),
        (changed(group=dict(input_activations=INT8_PER_TOKEN | dict(num_bits=4))), "INT4 input activations"),
        (changed(group=dict(input_activations=INT8_STATIC | dict(symmetric=False))), "asymmetric input"),
        (changed(group=dict(input_activations=INT8_STATIC | dict(dynamic=True))), "input strategy 'tensor'"),
        (changed(group=dict(output_activations=INT8_STATIC)), "output_activations"),
        (changed(format="marlin-24"), "format 'marlin-24'"),
        (changed(moe_sparsity_config={"method": "novice"}), "moe_sparsity_config"),
        (changed(dict(symmetric="no")), "symmetric='no'"),
        (changed(config_groups={}), "no config_groups"),
        (changed(ignore=["re:("]), "the invalid pattern '('"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(config, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        scheme_for(Checkpoint(config), QKV)


QKV = linear_info("attn.q_proj", "attn.k_proj", "attn.v_proj")


def test_fused_projections_must_share_a_scheme_if_their_tensors_are_unknown():
    with pytest.raises(ValueError, match=r"different schemes for attn\.q_proj and attn\.k_proj"):
        scheme_for(Checkpoint(quantization_config(ignore=["attn.k_proj"])), QKV)


def test_options_for_float_checkpoints_are_refused():
    with pytest.raises(ValueError, match="'group_size' is for weights that are rounded on load"):
        make_plan(Survey(), Checkpoint(quantization_config()), Request(Options(group_size=64)))


def test_activations_that_we_lack_can_be_overridden():
    config = quantization_config(inputs=INT8_STATIC | dict(symmetric=False))
    scheme = scheme_for(Checkpoint(config), QKV, activations="int8")
    assert scheme.describe() == "INT4 (groups of 128) x INT8 (per token)"
