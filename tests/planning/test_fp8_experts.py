"""Routed experts in FP8 are rounded to INT4 as they load. The other layers stay FP8."""

import json

import pytest
import torch

from tests.conftest import ON_GPU
from tests.support.compressed import edit_checkpoint, read_tensors, write_checkpoint
from tests.support.engine import prompt_logprobs
from tests.support.float_formats import E4M3, FP4_FORMATS, FP8_FORMATS
from tests.support.kernels import round_trip
from tests.support.models import load_reference, random_tokens, reference_logprobs, write_model
from tests.support.plans import inspected
from tests.support.plugin import distance, load_model, model_of, w4a8_engine
from tests.support.reloading import differing, parameters, reloadable
from vllm_w4a8.report import report

TOKENS = random_tokens(48)
EXPERT = "model.layers.0.mlp.experts.1.up_proj"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """The blocks of a matrix differ in size, and its last are partial."""
    model = write_model(
        tmp_path_factory.mktemp("float"), "qwen3_moe", num_experts=4, moe_intermediate_size=192
    )
    tensors = {key: tensor for key, tensor in read_tensors(model).items() if key.endswith("_proj.weight")}
    for tensor in tensors.values():
        tensor[:128, 128:] /= 2.5
    return edit_checkpoint(model, model, tensors)


def experts_of(model, options=None):
    return {
        key: p
        for key, p in parameters(load_model(model, options)).items()
        if ".experts." in key and p.numel()
    }


def same(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[key], second[key]) for key in first)


@pytest.mark.cpu_mode
@pytest.mark.parametrize("name", FP8_FORMATS)
def test_they_become_what_their_floats_would(source, tmp_path, name):
    model, twin = FP8_FORMATS[name].write(source, tmp_path)
    assert same(experts_of(model), experts_of(twin))
    assert same(experts_of(model, {"group_size": 32}), experts_of(twin, {"group_size": 32}))


@pytest.mark.cpu_mode
def test_experts_in_one_tensor_too(source, tmp_path):
    """transformers saves static input scales beside them."""
    model, twin = FP8_FORMATS["channel"].write(source, tmp_path)
    tensors = read_tensors(model)
    for layer in (f"model.layers.{index}.mlp.experts" for index in range(2)):
        for stack, parts in {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}.items():
            tensors[f"{layer}.{stack}_activation_scale"] = torch.ones(4)
            for ending in "", "_scale":
                each = [
                    [tensors.pop(f"{layer}.{e}.{part}.weight{ending}") for part in parts] for e in range(4)
                ]
                tensors[f"{layer}.{stack}{ending}"] = torch.stack([torch.cat(pair) for pair in each])
    stacked = write_checkpoint(tmp_path / "stacked", json.loads((model / "config.json").read_text()), tensors)
    assert same(experts_of(stacked), experts_of(twin))
    key = "model.layers.1.mlp.experts.down_proj_scale"
    cut = edit_checkpoint(stacked, tmp_path / "cut", {key: tensors[key][:, :8].clone()})
    problem = inspected(cut).problem
    assert "down_proj: its scales are in an unknown layout. An expert has [8, 1] for weights" in problem
    assert "Download" not in problem


@pytest.mark.cpu_mode
def test_llama_4s_stacks_have_their_inputs_first(tmp_path):
    """Gate and up together are square, so their shape does not show which way their two scales run."""
    sizes = dict(num_hidden_layers=1, intermediate_size=128, head_dim=64, attention_chunk_size=512)
    source = write_model(tmp_path / "float", "llama4_text", num_local_experts=4, **sizes)
    stored, floats = read_tensors(source), read_tensors(source)
    for key in [key for key in stored if ".experts." in key]:
        count = 2 if key.endswith("gate_up_proj") else 1
        scales = torch.arange(1, 4 * count + 1).view(4, count) / 512
        spread = scales.repeat_interleave(stored[key].shape[2] // count, 1)[:, None]
        stored |= {key: (stored[key] / spread).to(E4M3), f"{key}_weight_scale": scales}
        floats[key] = stored[key].float() * spread
    config = json.loads((source / "config.json").read_text())
    declared = {"quantization_config": FP8_FORMATS["tensor"].config}
    model = write_checkpoint(tmp_path / "model", config | declared, stored)
    found = experts_of(model)
    assert found and same(found, experts_of(write_checkpoint(tmp_path / "twin", config, floats)))


def test_a_block_fp8_model_is_served_with_its_attention_in_fp8(source, tmp_path):
    """CUTLASS's kernel takes the norm's blocks, as CPU mode's does."""
    model, twin = FP8_FORMATS["block"].write(source, tmp_path)
    rounded = {key: round_trip(tensor) for key, tensor in read_tensors(twin).items() if ".experts." in key}
    expected = reference_logprobs(load_reference(edit_checkpoint(twin, twin, rounded)), TOKENS)
    arguments, found = dict(dtype="bfloat16", linear_backend="cutlass") if ON_GPU else {}, []
    for hoist in True, False:
        with w4a8_engine(model, {"hoist": hoist}, **arguments) as llm:
            found.append(prompt_logprobs(llm, TOKENS))
            summary = report(model_of(llm))
        assert summary.layers["attention"] == {"block FP8 x FP8 on vLLM's fp8": 4}
        assert [
            runs.startswith("INT4 (groups of 64, from FP8) x INT8")
            for runs in summary.layers["routed experts"]
        ] == [True]
        assert summary.norms_hoisted == 4 * hoist
        assert distance(found[-1], expected) < 0.06
    assert ON_GPU or distance(*found) < 1e-3


@pytest.mark.cpu_mode
def test_an_option_keeps_them(source, tmp_path):
    model, twin = FP8_FORMATS["block"].write(source, tmp_path)
    option = "--additional-config", '{"w4a8_moe": {"expert_bits": 8}}'
    kept = inspected(model, "--capability", 9.0, *option)
    assert kept.serves and kept.layers["model.layers.0.mlp.experts"] == "block FP8 x FP8 on vLLM's fp8"
    assert "'expert_bits' is for checkpoints whose routed experts are FP8" in inspected(twin, *option).problem


@pytest.mark.cpu_mode
def test_those_beside_4_bit_experts_were_kept_on_purpose(source, tmp_path):
    fp4, fp8 = (
        read_tensors(form.write(source, tmp_path / name)[0])
        for name, form in dict(fp4=FP4_FORMATS["ling"], fp8=FP8_FORMATS["block"]).items()
    )
    tensors = {k: t for k, t in fp4.items() if "layers.1." not in k} | {
        k: t for k, t in fp8.items() if "layers.1." in k
    }
    config = json.loads((tmp_path / "fp4/model/config.json").read_text())
    layers = inspected(write_checkpoint(tmp_path / "mixed", config, tensors), "--capability", 9.0).layers
    assert [layers[f"model.layers.{index}.mlp.experts"].split(" x ")[0] for index in (0, 1)] == [
        "MXFP4",
        "block FP8",
    ]


@pytest.mark.cpu_mode
def test_a_reload_rounds_them_again(source, tmp_path):
    other = edit_checkpoint(
        source, tmp_path / "other", {k: t.flip(-1) for k, t in read_tensors(source).items()}
    )
    first, second = (
        FP8_FORMATS["block"].write(floats, tmp_path / floats.name)[0] for floats in (source, other)
    )
    wanted = parameters(load_model(second))
    with reloadable(first) as (model, reload):
        assert differing(model, wanted)
        reload(second)
    assert differing(model, wanted) == []


@pytest.mark.cpu_mode
@pytest.mark.parametrize(
    ("leaf", "change", "message"),
    [
        ("weight_scale_inv", lambda tensor: None, "lacks the weight scale of|lacks .*weight_scale_inv"),
        ("weight_scale_inv", lambda tensor: tensor[:1], r"weight_scale_inv: expected .* \[2, 2\]"),
        ("weight_scale_inv", lambda tensor: tensor * torch.inf, "weight_scale_inv: it holds NaN or infinity"),
        ("weight", lambda tensor: torch.full_like(tensor, torch.nan), "weight: it holds NaN or infinity"),
    ],
)
def test_damage_is_named(source, tmp_path, leaf, change, message):
    model, _ = FP8_FORMATS["block"].write(source, tmp_path)
    key = f"{EXPERT}.{leaf}"
    with pytest.raises(ValueError, match=message) as raised:
        load_model(edit_checkpoint(model, model, {key: change(read_tensors(model)[key])}))
    assert EXPERT in str(raised.value)
