"""`vllm-w4a8 inspect`, against what start-up really does."""

import json
import os
import re
import subprocess
import sys
from dataclasses import asdict, replace
from pathlib import Path

import pytest
import torch

from tests.model_patches.test_architectures import write
from tests.support.compressed import (
    FP8_STATIC,
    edit_checkpoint,
    quantization_config,
    read_tensors,
    write_checkpoint,
)
from tests.support.formats import FORMATS
from tests.support.models import write_model
from tests.support.plans import inspected
from tests.support.plugin import in_new_processes, load_model
from tests.support.ranks import first_ranks_outcomes
from vllm_w4a8.cli import main
from vllm_w4a8.report import report

pytestmark = pytest.mark.cpu_mode

EXPERT = "model.layers.1.mlp.experts.2.up_proj"
GROUPED = dict(n_routed_experts=4, num_experts_per_tok=2, moe_intermediate_size=128, first_k_dense_replace=1)
LATENT = dict(kv_lora_rank=64, qk_nope_head_dim=32, qk_rope_head_dim=32, v_head_dim=64, q_lora_rank=64)
LATENT |= dict(n_group=2, topk_group=1, num_key_value_heads=4, topk_method="noaux_tc", scoring_func="sigmoid")
FLOAT32 = ("--dtype", "float32")


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("float"), "qwen3_moe", num_experts=12)


@pytest.fixture(scope="module")
def gptq(source, tmp_path_factory):
    return FORMATS["gptq"].write(source, tmp_path_factory.mktemp("gptq"))[0]


def assert_foreseen(found, started):
    """`started` is start-up's report, as a dict."""
    assert found.serves, found.problem
    foreseen, started = dict(found.report), json.loads(json.dumps(started))
    for summary in foreseen, started:
        del summary["bytes_held"]  # by that process
    assert foreseen == started


@pytest.mark.parametrize(
    ("architecture", "fields", "form", "options"),
    [
        ("qwen3_moe", {}, None, {"activations": "fp8", "attention_bits": 4, "group_size": 32}),
        ("qwen3_moe", {}, "w4afp8", {}),
        ("qwen3_moe", {}, "gptq-act-order", {}),
        ("granitemoe", {}, None, {"attention_bits": 16}),
        ("llama", dict(tie_word_embeddings=True), "modelopt", {"hoist": False}),
        ("mixtral", {}, "awq", {"exact_scales": True}),
        ("glm4_moe", GROUPED | dict(head_dim=64), "compressed", {}),
        ("deepseek_v3", GROUPED | LATENT, "awq", {}),
    ],
)
def test_it_gives_start_ups_summary(tmp_path, monkeypatch, architecture, fields, form, options):
    monkeypatch.setenv("VLLM_MLA_DISABLE", "1")
    model = write_model(tmp_path / "float", architecture, **fields)
    model = FORMATS[form].write(model, tmp_path)[0] if form else model
    found = inspected(model, *FLOAT32, "--additional-config", json.dumps({"w4a8_moe": options}))
    assert_foreseen(found, asdict(report(load_model(model, options))))
    assert sum(found.norms.values()) == found.report["norms_hoisted"] and len(found.norms) == 4


def test_it_gives_the_verdict_and_summary_of_real_ranks(tmp_path):
    """Three ranks can share 6 query heads and 1 or 3 KV heads, but not 2."""

    def write(name, architecture, form, **fields):
        sizes = dict(num_attention_heads=6, head_dim=64, intermediate_size=384, vocab_size=768)
        model = write_model(tmp_path / name, architecture, num_hidden_layers=1, **sizes | fields)
        return FORMATS[form].write(model, model / form)[0] if form else model

    experts = dict(num_experts=6, moe_intermediate_size=192)
    cases = [
        (write("replicated", "qwen3", None, num_key_value_heads=1), False),
        (write("cut-groups", "qwen3_moe", "gptq-symmetric", num_key_value_heads=3, **experts), False),
        (write("by-expert", "qwen3_moe", "awq", num_key_value_heads=3, **experts), True),
        (write("uneven", "qwen3", None, num_key_value_heads=2), False),
    ]
    ranks = in_new_processes(first_ranks_outcomes, [(cases, tmp_path, rank, 3) for rank in range(3)])
    outcomes = ranks[0].result()
    assert [outcome is not None for outcome in outcomes] == [True, True, True, False]
    for (model, by_expert), started in zip(cases, outcomes, strict=True):
        found = inspected(model, *FLOAT32, "-tp", 3, *["--enable-expert-parallel"] * by_expert)
        if started:
            assert_foreseen(found, started)
            assert found.bytes_unquantized == pytest.approx(inspected(model).bytes_unquantized, rel=0.02)
        else:
            assert found.serves is False and "total_num_kv_heads" in found.problem


def refusal(model):
    """Start-up and `inspect` must give the same one."""
    with pytest.raises(ValueError) as caught:
        load_model(model)
    found = inspected(model, *FLOAT32)
    assert (found.serves, found.problem) == (False, str(caught.value))
    return found.problem


@pytest.mark.parametrize(
    ("removed", "added", "fields", "message"),
    [
        (f"{EXPERT}.scales", {}, {}, f"lacks {EXPERT}.scales"),
        (EXPERT, {}, {}, f"lacks {EXPERT}."),
        ("up_proj", {}, {}, "lacks model.layers.0.mlp.experts.0.up_proj"),
        (r"1\.self_attn\.k_proj", {}, {}, "lacks model.layers.1.self_attn.k_proj"),
        (r"layers\.1\.", {}, {}, "lacks model.layers.1."),
        (r"model\.norm", {}, {}, "model.norm.weight"),
        ("^$", {"qzeros": torch.zeros(3, 16).int()}, {}, f"{EXPERT}.qzeros: expected torch.int32 [4, 16]"),
        ("^$", {"weight_scale": torch.ones(1)}, {}, f"{EXPERT}.weight_scale is no part"),
        (
            "^$",
            {},
            dict(moe_intermediate_size=192),
            "expected torch.int32 [24, 256], found torch.int32 [16, 256]",
        ),
        ("^$", {}, dict(num_key_value_heads=1), "k_proj.qweight: expected torch.int32 [32, 64]"),
        ("^$", {}, dict(num_hidden_layers=1), "cannot take model.layers.1."),
    ],
)
def test_both_refuse_a_damaged_checkpoint_alike(gptq, tmp_path, removed, added, fields, message):
    tensors = {name: tensor for name, tensor in read_tensors(gptq).items() if not re.search(removed, name)}
    tensors |= {f"{EXPERT}.{leaf}": tensor for leaf, tensor in added.items()}
    config = json.loads((gptq / "config.json").read_text()) | fields
    assert message in refusal(write_checkpoint(tmp_path, config, tensors))


def test_a_layer_of_vllms_needs_its_scale(source, tmp_path):
    name = "model.layers.0.self_attn.o_proj"
    model, _ = FORMATS["w4afp8"].write(source, tmp_path)
    weight = {f"{name}.weight": torch.zeros(256, 256, dtype=torch.float8_e4m3fn)}
    assert f"weight scale of {name}" in refusal(edit_checkpoint(model, tmp_path / "fp8", weight))


def test_shards_that_are_missing_or_elsewhere_are_named(gptq, tmp_path):
    model = edit_checkpoint(gptq, tmp_path, {})
    for shard, message in (
        ("second.safetensors", "second.safetensors is missing"),
        ("../x", "outside its folder"),
    ):
        (model / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"x": shard}}))
        assert message in refusal(model)


@pytest.mark.parametrize(
    ("weights", "packed", "runs"),
    [
        (dict(num_bits=8, type="int", strategy="group", group_size=128), (torch.int32, 64), "INT8 x 16 bits"),
        (dict(num_bits=4, type="float", strategy="tensor_group", group_size=16), (torch.uint8, 128), "NVFP4"),
    ],
)
def test_a_layer_of_vllms_is_weighed_unpacked(source, tmp_path, weights, packed, runs):
    name, config = "model.layers.0.self_attn.o_proj", quantization_config(targets=["re:.*experts.*"])
    config["config_groups"]["other"] = dict(targets=[name], weights=FP8_STATIC | weights)
    model, _ = replace(FORMATS["compressed"], config=config, rounding={}, targets="experts.*proj$").write(
        source, tmp_path
    )
    added = {
        f"{name}.weight_packed": torch.zeros(256, packed[1], dtype=packed[0]),
        f"{name}.weight_scale": torch.ones(1),
    }
    if runs == "NVFP4":
        added[f"{name}.weight_global_scale"] = torch.ones(1)
        added[f"{name}.weight_scale"] = torch.ones(256, 16).to(torch.float8_e4m3fn)
    found = inspected(
        edit_checkpoint(model, tmp_path / "mixed", {f"{name}.weight": None}, added), "--capability", "10.0"
    )
    assert found.layers[name].startswith(runs) and "on vLLM's" in found.layers[name]
    assert found.bytes_unquantized == sum(tensor.nbytes for tensor in read_tensors(source).values())


def test_it_goes_by_the_card(gptq):
    hopper, ampere = (inspected(gptq, "--capability", card).layers for card in ("9.0", "8.6"))
    assert hopper["model.layers.0.mlp.experts"].endswith("on hopper with fused top-k")
    assert "on ampere with fused top-k" in ampere["model.layers.0.mlp.experts"]
    fp8 = inspected(
        gptq, "--capability", "8.6", "--additional-config", '{"w4a8_moe": {"activations": "fp8"}}'
    )
    assert fp8.serves is False and "need compute capability 8.9" in fp8.problem


def test_each_generation_gets_its_own_kernels(tmp_path):
    model = write(tmp_path, "glm4_moe")

    def runs(capability):
        layers = inspected(model, "--capability", capability).summary
        return [
            line.partition(" on ")[2] for kind in ("routed experts", "attention") for line in layers[kind]
        ]

    assert runs("8.6") == ["ampere with fused top-k", "gemv and cutlass"]
    assert runs("9.0") == ["hopper with fused top-k", "gemv and cutlass"]
    assert runs("10.0") == ["triton with vLLM's top-k (not fused for this router and back end)", "triton"]


def test_where_it_cannot_tell_it_says_so(gptq, tmp_path, capsys):
    (tmp_path / "config.json").write_text((gptq / "config.json").read_text())
    for arguments, reason in (
        ([tmp_path], "headers are not known"),
        ([gptq, "-pp", 2], "only tensor and expert"),
    ):
        assert inspected(*arguments).serves is None
        main(["inspect", *map(str, arguments)])
        printed = capsys.readouterr().out
        assert reason in printed and "will serve" not in printed


def test_the_command_needs_no_gpu_no_cpu_mode_and_no_weights(tmp_path):
    """With latent attention, which CPU mode cannot run. The file's data is a hole."""
    fields = GROUPED | LATENT
    shard = write_model(tmp_path, "deepseek_v3", **fields) / "model.safetensors"
    content = shard.read_bytes()
    shard.write_bytes(content[: 8 + int.from_bytes(content[:8], "little")])
    os.truncate(shard, len(content))
    environment = {key: value for key, value in os.environ.items() if key != "W4A8_CPU"}
    command = [
        Path(sys.executable).with_name("vllm-w4a8"),
        "inspect",
        tmp_path,
        "--tensor-parallel-size",
        "2",
    ]
    lines = subprocess.check_output(
        command, env=environment | {"CUDA_VISIBLE_DEVICES": "-1"}, text=True
    ).splitlines()
    assert lines[0].endswith("(unquantized) will serve on compute capability 9.0, at tensor-parallel size 2.")
    assert lines[2].startswith("  routed experts: INT4 (groups of 64) x INT8 (per token) on hopper")
    assert {"  norms hoisted: 4 of 4", "    model.layers.*.input_layernorm"} <= set(lines)


def test_a_refusal_is_status_1_and_a_folder_that_is_no_model_an_error(gptq, tmp_path, capsys):
    with pytest.raises(SystemExit, match=r"^1$"):
        main(["inspect", str(gptq), "--tensor-parallel-size", "3"])
    assert "will not serve" in capsys.readouterr().out
    with pytest.raises(SystemExit, match=r"has no config\.json"):
        main(["inspect", str(tmp_path)])
