"""Checkpoints whose modules differ in their schemes, or are left in floats."""

import re
from dataclasses import replace

import pytest
import torch

from tests.support import formats
from tests.support.compressed import (
    config_of,
    edit_checkpoint,
    quantization_config,
    read_tensors,
    write_checkpoint,
)
from tests.support.formats import FORMATS, GPTQ, Format
from tests.support.models import write_model
from tests.support.plans import experts_info, scheme_for
from tests.support.plugin import distance, layer_context, load_model, plugin_log
from tests.support.twins import INT8, expected, serve
from vllm_w4a8.checkpoints.checkpoint import Checkpoint
from vllm_w4a8.checkpoints.headers import Header, read_headers
from vllm_w4a8.engine.startup import plan_model
from vllm_w4a8.layers.target import Target

pytestmark = pytest.mark.cpu_mode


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


def test_a_checkpoint_whose_experts_were_skipped_is_refused(source, tmp_path):
    model, _ = replace(FORMATS["compressed"], targets=r"self_attn.*_proj$").write(source, tmp_path)
    with pytest.raises(ValueError, match="quantizes the experts, but only float tensors for them"):
        load_model(model)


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
