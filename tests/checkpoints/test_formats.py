"""Every format in the real engine, against a float model of the weights that it holds."""

import json
import re
from dataclasses import replace
from functools import partial

import pytest
import torch

from tests.support import formats
from tests.support.compressed import edit_checkpoint, quantization_config, read_tensors, write_checkpoint
from tests.support.engine import prompt_logprobs
from tests.support.formats import FORMATS, GPTQ, Format
from tests.support.models import load_reference, random_tokens, reference_logprobs, write_model
from tests.support.plans import experts_info, inspected, scheme_for
from tests.support.plugin import (
    counted_quantizations,
    distance,
    engine_config,
    layer_context,
    load_model,
    model_of,
    plugin_log,
    w4a8_engine,
)
from vllm_w4a8.checkpoints.checkpoint import Checkpoint
from vllm_w4a8.checkpoints.headers import Header, read_headers
from vllm_w4a8.engine.startup import plan_model
from vllm_w4a8.layers.target import Target
from vllm_w4a8.report import report

pytestmark = pytest.mark.cpu_mode

TOKENS = random_tokens(48)
INT8, FP8 = 0.03, 0.06  # what rounding the activations costs


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """One layer of experts, and one dense MLP."""
    return write_model(tmp_path_factory.mktemp("float"), "qwen3_moe", num_experts=4, mlp_only_layers=[1])


def expected(twin):
    return reference_logprobs(load_reference(twin), TOKENS)


def serve(model, options=None, **arguments):
    with w4a8_engine(model, options, **arguments) as llm:
        return prompt_logprobs(llm, TOKENS), report(model_of(llm))


def same_weights(*models):
    first, *others = (load_model(model).state_dict() for model in models)
    kept = [key for key, tensor in first.items() if tensor.numel()]
    return all(torch.equal(first[key], other[key]) for other in others for key in kept)


def config_of(model):
    return json.loads((model / "config.json").read_text())


@pytest.mark.parametrize(
    ("name", "runs", "hoisted"),
    [
        ("gptq", "(groups of 64) x INT8 (per token)", 4),
        ("gptq-act-order", "(groups of 64, reordered inputs) x INT8 (per token)", 0),
        ("compressed-act-order", "(groups of 64, reordered inputs) x INT8 (per token)", 0),
        ("auto-round", "(groups of 128) x INT8 (per token)", 4),
        ("awq", "(groups of 64) x INT8 (per token)", 4),
        ("w4afp8", "(groups of 128) x FP8 (static)", 1),
        ("modelopt", "(groups of 128, pre-quant scale) x FP8 (static)", 4),
        ("modelopt-by-expert", "(groups of 128, pre-quant scale for each expert) x FP8 (static)", 3),
    ],
)
def test_the_engine_serves_the_stored_weights(source, tmp_path, name, runs, hoisted):
    model, twin = FORMATS[name].write(source, tmp_path)
    logprobs, summary = serve(model)
    _, off_by_one = FORMATS[name].write(source, tmp_path / "wrong", zero_error=1)
    tolerance = FP8 if "FP8" in runs else INT8
    assert distance(logprobs, expected(twin)) < tolerance < distance(logprobs, expected(off_by_one)) / 3
    (described,) = summary.layers["routed experts"]
    assert described.startswith(f"INT4 {runs} on reference")
    assert summary.norms_hoisted == hoisted


@pytest.mark.parametrize(("name", "activations"), [("awq", "fp8"), ("modelopt", "int8"), ("w4afp8", "int8")])
def test_the_user_may_override_the_activations(source, tmp_path, name, activations):
    model, twin = FORMATS[name].write(source, tmp_path)
    logprobs, summary = serve(model, {"activations": activations})
    assert distance(logprobs, expected(twin)) < (FP8 if activations == "fp8" else INT8)
    assert all(f"x {activations.upper()} (per token)" in runs for runs in summary.layers["routed experts"])


def test_a_shared_pre_quant_scale_costs_no_pass_and_compiles(source, tmp_path):
    model, _ = FORMATS["modelopt"].write(source, tmp_path)
    with w4a8_engine(
        model, compilation_config={"mode": 3, "backend": "eager", "custom_ops": ["none"]}
    ) as llm:
        with counted_quantizations() as counts:
            hoisted = prompt_logprobs(llm, TOKENS)
        summary = report(model_of(llm))
    assert (counts["fused"], counts["separate"]) == (4, 3)  # two o_proj, and the dense down_proj
    assert summary.moe_hand_overs == summary.moe_calls > 0
    torch.testing.assert_close(hoisted, serve(model, {"hoist": False})[0], atol=1e-5, rtol=0)


def test_every_packing_of_zero_points_gives_the_same_weights(source, tmp_path):
    """Each matrix has the zero points 0, 8 and 15."""
    names = ("gptq", "gptqmodel", "gptq-v2", "awq", "compressed")
    assert same_weights(*(FORMATS[name].write(source, tmp_path / name)[0] for name in names))


def test_harmless_labels_change_no_weight(source, tmp_path):
    variants = {
        "plain": FORMATS["gptq-symmetric"],
        "version-2-labelled-1": Format(GPTQ, formats.gptq_v2, {}),
        "static-order": Format(GPTQ | dict(desc_act=True, static_groups=True), formats.gptq, {}),
        "zero-biases": Format(GPTQ, lambda r: formats.gptq(r) | dict(bias=torch.zeros(len(r.codes))), {}),
    }
    assert same_weights(*(form.write(source, tmp_path / name)[0] for name, form in variants.items()))


@pytest.mark.parametrize(
    ("rounding", "message"),
    [
        (dict(symmetric=False), "qzeros: the config says that the weights are symm"),
        (dict(order=str), "g_idx: it reorders"),
    ],
)
def test_a_label_that_the_tensors_contradict_is_refused(source, tmp_path, rounding, message):
    with pytest.raises(ValueError, match=f"{message}(?!.*Download)"):
        load_model(Format(GPTQ, formats.gptq, rounding).write(source, tmp_path)[0])


AWQ = FORMATS["awq"].config


@pytest.mark.parametrize("symmetric", [True, False])
def test_quarks_awq_is_signed_if_it_is_symmetric(source, tmp_path, symmetric):
    """AutoRound's says `zero_point: false` too, of unsigned codes."""
    config, offset = AWQ | dict(zero_point=not symmetric), 8 * symmetric
    variants = {
        "reorder": (dict(pack_method="reorder"), partial(formats.awq, offset=offset)),
        "order": (dict(pack_method="order"), partial(formats.awq, order=None, offset=offset)),
        "unsigned": ({}, formats.awq),
    }
    for name, (fields, write) in variants.items():
        form = Format(config | fields, write, dict(size=64, symmetric=symmetric), r"mlp\.gate$|_proj$")
        model, twin = form.write(source, tmp_path / name)
        router = load_model(model).model.layers[0].mlp.gate.weight
        assert torch.equal(router, read_tensors(twin)["model.layers.0.mlp.gate.weight"])
    assert same_weights(tmp_path / "order" / "model", tmp_path / "reorder" / "model")


def test_the_engine_serves_quarks_signed_codes(source, tmp_path):
    config = AWQ | dict(zero_point=False, pack_method="reorder")
    model, twin = Format(config, partial(formats.awq, offset=8), dict(size=64)).write(source, tmp_path)
    assert distance(serve(model)[0], expected(twin)) < INT8


@pytest.mark.parametrize(
    ("fields", "symmetric", "offset"),
    [
        (dict(zero_point=False), True, 8),
        (dict(zero_point=False, pack_method="reorder"), True, 0),
        (dict(zero_point=True, pack_method="reorder"), False, 8),
    ],
)
def test_awq_codes_of_the_other_signedness_are_refused(source, tmp_path, fields, symmetric, offset):
    form = Format(AWQ | fields, partial(formats.awq, offset=offset), dict(size=64, symmetric=symmetric))
    with pytest.raises(ValueError, match=r"zero points are not those of \w*signed codes"):
        load_model(form.write(source, tmp_path)[0])


def test_layers_and_experts_of_any_width_serve(source, tmp_path):
    """The router is always floats, the experts' parts differ, and no kernel takes 3 bits."""
    widths = {r".*mlp\.gate$": 8, r".*experts.*down_proj": 8, r".*0\.self_attn\.k_proj": 2, r".*o_proj": 3}

    def rounding(name):
        return dict(bits=next((bits for rule, bits in widths.items() if re.match(rule, name)), 4))

    config = GPTQ | dict(dynamic={rule: dict(bits=bits) for rule, bits in widths.items()})
    model, twin = Format(config, formats.gptq, rounding, r"_proj$|mlp\.gate$").write(source, tmp_path)
    with plugin_log() as log:
        logprobs, summary = serve(model)
    assert distance(logprobs, expected(twin)) < INT8
    assert summary.layers["routed experts"] == summary.layers["routers"] == {"unquantized": 1}
    assert summary.layers["attention"]["unquantized"] == 3
    assert len(re.findall("no kernel takes .*o_proj", log.getvalue())) == 2


def test_stacked_experts_may_differ_in_width(source, tmp_path):
    config = quantization_config(group_size=64, symmetric=False)
    fp8 = dict(num_bits=8, type="float", strategy="channel")
    config["config_groups"]["fp8"] = dict(targets=["re:.*experts.*down_proj"], weights=fp8)
    form = replace(FORMATS["compressed"], config=config, targets=r"(experts.*(gate|up)|o)_proj$")
    model, twin = form.write(source, tmp_path)
    tensors, floats, prefix = read_tensors(model), read_tensors(twin), "model.layers.0.mlp.experts"
    down = torch.stack([tensors.pop(f"{prefix}.{e}.down_proj.weight") for e in range(4)])
    values, scales = (down * 64).to(torch.float8_e4m3fn), torch.full((4, 256, 1), 1 / 64)
    tensors |= {f"{prefix}.down_proj": values, f"{prefix}.down_proj_scale": scales}
    loaded = load_model(write_checkpoint(tmp_path / "3d", config_of(model), tensors))
    experts = loaded.model.layers[0].mlp.experts.routed_experts
    assert torch.equal(experts.w2_weight, values.float() / 64)
    assert torch.equal(experts.w13_weight[3, :128], floats[f"{prefix}.3.gate_proj.weight"])


def test_a_rotation_in_the_weights_serves_and_an_unknown_field_can_be_overridden(source, tmp_path):
    model, _ = FORMATS["compressed"].write(source, tmp_path)
    apply = [dict(targets=["re:.*o_proj"], location="weight_output", inverse=False, ignore=[])]
    config = FORMATS["compressed"].config | dict(
        transform_config=dict(config_groups=dict(R1=dict(apply=apply)))
    )
    noted = config_of(model) | dict(quantization_config=config | dict(note="mine"))
    edited = write_checkpoint(tmp_path / "noted", noted, read_tensors(model))
    with pytest.raises(ValueError, match=r"unknown field 'note'.*--hf-overrides"):
        load_model(edited)
    loaded = load_model(edited, hf_overrides=dict(quantization_config=config))
    torch.testing.assert_close(loaded.state_dict(), load_model(model).state_dict(), rtol=0, atol=0)


def test_dynamic_rules_and_the_tensors_decide_together(source, tmp_path):
    # The loose rule for routers also catches gate_proj, and no rule says that o_proj was left alone.
    rules = {r"+:.*down_proj": dict(group_size=32, sym=False), r"-:.*mlp.gate": {}, r"-:.*1\.self_attn": {}}
    form = Format(
        GPTQ | dict(dynamic=rules),
        formats.gptq,
        lambda name: dict(size=32, symmetric=False) if "down" in name else {},
        r"mlp.*_proj$|0\.self_attn\.[qkv]_proj$",
    )
    model, twin = form.write(source, tmp_path)
    logprobs, summary = serve(model)
    assert distance(logprobs, expected(twin)) < INT8
    assert "(groups of 128 and groups of 32)" in next(iter(summary.layers["routed experts"]))
    assert summary.layers["attention"]["unquantized"] == 3
    assert len(summary.layers["MLP"]) == 2 and "unquantized" not in summary.layers["MLP"]


def test_what_vllm_needs_as_floats_is_widened(source, tmp_path):
    """A packed router and head, and an INT4 q beside a BF16 k."""
    form = replace(FORMATS["gptq-act-order"], targets=r"(mlp.*|0\.self_attn\.q)_proj$|mlp\.gate$|lm_head")
    model, twin = form.write(source, tmp_path)
    with plugin_log() as log:
        logprobs, summary = serve(model)
    assert distance(logprobs, expected(twin)) < INT8
    assert summary.layers["routers"] == {"unquantized": 1}
    assert re.findall(r"the parts of (\S+) differ", log.getvalue()) == ["model.layers.0.self_attn.qkv_proj"]


def test_a_shared_expert_may_stay_float_and_its_gate_be_packed(tmp_path):
    sizes = dict(moe_intermediate_size=64, shared_expert_intermediate_size=64, num_hidden_layers=1)
    source = write_model(tmp_path / "float", "qwen2_moe", num_experts=4, num_experts_per_tok=2, **sizes)
    form = replace(FORMATS["compressed"], targets=r"\.experts.*_proj$|shared_expert_gate$")
    model, twin = form.write(source, tmp_path)
    logprobs, summary = serve(model)
    assert distance(logprobs, expected(twin)) < INT8
    assert all(summary.layers[kind].keys() == {"unquantized"} for kind in ("routers", "shared experts"))


@pytest.mark.parametrize(
    ("name", "style"),
    [("compressed", "{}.{}"), ("compressed", "bare"), ("gptq-act-order", "{}.{}"), ("modelopt", "{}.{}")],
)
def test_experts_may_be_stored_as_3d_tensors(source, tmp_path, name, style):
    """Gate and up together are as wide as the hidden size, so no shape would show a transposition."""
    model, _ = FORMATS[name].write(source, tmp_path)
    tensors, prefix, stacked = read_tensors(model), "model.layers.0.mlp.experts", {}
    for leaf in {key.rpartition(".")[2] for key in tensors if key.startswith(prefix)}:
        gate, up, down = (
            torch.stack([tensors.pop(f"{prefix}.{expert}.{projection}_proj.{leaf}") for expert in range(4)])
            for projection in ("gate", "up", "down")
        )
        gate_up = torch.cat((gate, up), 2 if "gptq" in name else 1) if gate.ndim == 3 else gate
        for projection, tensor in ("gate_up_proj", gate_up), ("down_proj", down):
            key = (
                projection + leaf.removeprefix("weight")
                if style == "bare"
                else style.format(projection, leaf)
            )
            stacked[f"{prefix}.{key}"] = tensor
    if name == "compressed":  # its index says nothing, and so is one vector for all
        stacked |= {key: tensor[0].clone() for key, tensor in stacked.items() if key.endswith("g_idx")}
    assert same_weights(model, write_checkpoint(tmp_path / "3d", config_of(model), tensors | stacked))


def test_a_checkpoint_whose_experts_were_skipped_is_refused(source, tmp_path):
    model, _ = replace(FORMATS["compressed"], targets=r"self_attn.*_proj$").write(source, tmp_path)
    with pytest.raises(ValueError, match="quantizes the experts, but only float tensors for them"):
        load_model(model)


def move_config_out(model, directory, content, name="hf_quant_config.json"):
    config = config_of(model)
    del config["quantization_config"]
    moved = write_checkpoint(directory, config, read_tensors(model))
    (moved / name).write_text(json.dumps(content))
    return moved


def test_modelopts_older_config_file_is_read(source, tmp_path):
    model, _ = FORMATS["modelopt"].write(source, tmp_path)
    fields = dict(
        quant_algo="W4A8_AWQ", kv_cache_quant_algo=None, group_size=128, exclude_modules=["lm_head"]
    )
    older = move_config_out(
        model, tmp_path / "older", dict(producer=dict(name="modelopt"), quantization=fields)
    )
    assert same_weights(model, older)
    with pytest.raises(ValueError, match="ModelOpt"):
        engine_config(older, quantization=None)


@pytest.mark.parametrize(
    ("name", "file", "content"),
    [
        ("gptq-symmetric", "quantize_config.json", dict(bits=4, group_size=128, sym=True)),
        ("awq", "quant_config.json", dict(w_bit=4, q_group_size=64, version="GEMM")),
    ],
)
def test_an_older_tools_own_config_file_is_read(source, tmp_path, name, file, content):
    model, _ = FORMATS[name].write(source, tmp_path)
    older = move_config_out(model, tmp_path / "older", content, file)
    assert same_weights(model, older)
    assert inspected(older).layers == inspected(model).layers != {}
    stray = edit_checkpoint(source, tmp_path / "float", {})
    (stray / file).write_text(json.dumps(content))
    assert inspected(stray).format == "unquantized"


def test_an_embedding_takes_its_own_groups_scheme(source, tmp_path):
    config = quantization_config(group_size=64, symmetric=False)
    own = quantization_config(group_size=32, symmetric=False, targets=["Embedding"])
    config["config_groups"]["group_1"] = own["config_groups"]["group_0"]
    form = Format(
        config,
        formats.compressed,
        lambda name: dict(size=32 if "embed" in name else 64, symmetric=False),
        r"_proj$|embed_tokens$",
    )
    model, twin = form.write(source, tmp_path)
    assert torch.equal(
        load_model(model).model.embed_tokens.weight, read_tensors(twin)["model.embed_tokens.weight"]
    )


def test_a_float_layer_of_a_packed_checkpoint_needs_every_expert_and_bias(source, tmp_path):
    """vLLM's own method would leave the gap unfilled."""
    config = quantization_config(ignore=["re:.*experts.*"])
    model, _ = Format(config, formats.compressed, {}, "o_proj$").write(source, tmp_path)
    layer = "model.layers.0.mlp.experts"
    with pytest.raises(ValueError, match=f"lacks {layer}.2.up_proj.weight"):
        load_model(edit_checkpoint(model, tmp_path / "edited", {f"{layer}.2.up_proj.weight": None}))
    info, headers = replace(experts_info(layer, 4), has_bias=True), read_headers(str(model))
    biases = {f"{module}.bias": Header(torch.float32, (128,)) for module in info.modules}
    del biases[f"{layer}.2.up_proj.bias"]
    with pytest.raises(ValueError, match=f"lacks {layer}.2.up_proj.bias"):
        scheme_for(Checkpoint(config, {**headers, **biases}), info)


def planned_config(model):
    with layer_context(model) as config:
        plan_model(config, config.model_config, "", Target.here(), download=True)
    return config.quant_config


def test_models_can_see_the_size_of_fp8_blocks(source, tmp_path):
    name = "model.layers.0.self_attn.o_proj"
    model, _ = FORMATS["w4afp8"].write(source, tmp_path)
    assert not hasattr(planned_config(model), "weight_block_size")
    weight = {f"{name}.weight": torch.zeros(256, 256, dtype=torch.float8_e4m3fn)}
    blocked = edit_checkpoint(model, tmp_path / "fp8", weight, {f"{name}.weight_scale_inv": torch.ones(2, 2)})
    assert planned_config(blocked).weight_block_size == [128, 128]


def test_w4afp8_as_nvidias_script_writes_it(source, tmp_path):
    model, _ = FORMATS["w4afp8"].write(source, tmp_path)
    scales = {key: tensor for key, tensor in read_tensors(model).items() if key.endswith("input_scale")}
    renamed = {
        key.replace("gate_proj", "w1").replace("up_proj", "w3").replace("down_proj", "w2"): tensor
        for key, tensor in scales.items()
    }
    edited = edit_checkpoint(model, tmp_path / "renamed", dict.fromkeys(scales), added=renamed)
    content = dict(quantization=dict(quant_algo="MIXED_PRECISION", kv_cache_quant_algo=None))
    assert same_weights(model, move_config_out(edited, tmp_path / "nvidia", content))
    uncalibrated = load_model(edit_checkpoint(model, tmp_path / "dynamic", dict.fromkeys(scales)))
    assert "x FP8 (per token)" in next(iter(report(uncalibrated).layers["routed experts"]))


def test_a_pre_quant_scale_that_one_part_lacks_is_named(source, tmp_path):
    name = "model.layers.0.mlp.experts.2.up_proj.pre_quant_scale"
    model, _ = FORMATS["modelopt"].write(source, tmp_path)
    with pytest.raises(ValueError, match=f"lacks {name}"):
        load_model(edit_checkpoint(model, tmp_path / "edited", {name: None}))


@pytest.mark.parametrize("name", ["gptq-act-order", "modelopt"])
def test_dummy_weights_need_no_tensors(source, tmp_path, name):
    (tmp_path / "config.json").write_text(
        json.dumps(config_of(source) | {"quantization_config": FORMATS[name].config})
    )
    layers = report(load_model(tmp_path, load_format="dummy")).layers
    assert all(runs.startswith("INT4") for kind in ("routed experts", "attention") for runs in layers[kind])
