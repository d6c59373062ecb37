"""Every INT4 format and packing, against a float model of the weights that it holds."""

import json
from functools import partial

import pytest
import torch

from tests.support import formats
from tests.support.compressed import config_of, edit_checkpoint, read_tensors, write_checkpoint
from tests.support.engine import prompt_logprobs
from tests.support.formats import FORMATS, GPTQ, Format
from tests.support.plugin import counted_quantizations, distance, load_model, model_of, w4a8_engine
from tests.support.twins import FP8, INT8, TOKENS, expected, same_weights, serve
from vllm_w4a8.report import report

pytestmark = pytest.mark.cpu_mode

AWQ = FORMATS["awq"].config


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
