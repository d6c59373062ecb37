"""`vllm-w4a8 inspect`, against what start-up really does."""

import json
import re
import subprocess
import sys

import pytest
import torch

from tests.support.compressed import edit_checkpoint, read_tensors, write_checkpoint
from tests.support.formats import FORMATS
from tests.support.models import write_model
from tests.support.plugin import load_model
from vllm_w4a8.checkpoints.forecast import forecast
from vllm_w4a8.cli import main
from vllm_w4a8.report import report

EXPERT = "model.layers.1.mlp.experts.2.up_proj"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("float"), "qwen3_moe", num_experts=12)


@pytest.fixture(scope="module")
def gptq(source, tmp_path_factory):
    return FORMATS["gptq"].write(source, tmp_path_factory.mktemp("gptq"))[0]


@pytest.mark.cpu_mode
@pytest.mark.parametrize("name", [None, "awq", "w4afp8"])
def test_the_forecast_is_what_start_up_reports(source, tmp_path, name):
    model = FORMATS[name].write(source, tmp_path)[0] if name else source
    expected, found = report(load_model(model)), forecast(str(model))
    layers = {
        kind: {runs.split(" on ")[0]: n for runs, n in row.items()} for kind, row in expected.layers.items()
    }
    assert found.serves and found.summary == layers
    assert found.bytes_unquantized == pytest.approx(expected.bytes_unquantized, rel=1e-4)
    assert found.bytes_per_rank == pytest.approx(expected.bytes_packed, rel=0.01)


def test_the_command_needs_no_vllm(gptq):
    code = "import sys; from vllm_w4a8.cli import main; main()"
    code += "; assert not {'vllm', 'transformers'} & set(sys.modules)"
    arguments = ["inspect", str(gptq), "--tensor-parallel-size", "2", "--json"]
    found = json.loads(subprocess.check_output([sys.executable, "-c", code, *arguments]))
    assert (found["serves"], found["format"]) == (True, "gptq")
    assert found["layers"]["model.layers.0.mlp.experts"] == "INT4 (groups of 64) x INT8 (per token)"
    assert 0.5 < found["bytes_per_rank"] / forecast(str(gptq)).bytes_per_rank < 0.65


@pytest.mark.parametrize(
    ("removed", "added", "message"),
    [
        (["scales"], {}, f"lacks {EXPERT}.scales"),
        (["scales", "qweight", "qzeros", "g_idx"], {}, f"lacks {EXPERT}."),
        ([], {"qzeros": torch.zeros(3, 16).int()}, f"{EXPERT}.qzeros: expected torch.int32 [4, 16]"),
        ([], {"weight_scale": torch.ones(1)}, f"{EXPERT}.weight_scale is no part"),
    ],
)
def test_a_damaged_checkpoint_will_not_serve(gptq, tmp_path, capsys, removed, added, message):
    changes, added = (
        {f"{EXPERT}.{leaf}": None for leaf in removed},
        {f"{EXPERT}.{k}": t for k, t in added.items()},
    )
    with pytest.raises(SystemExit, match="1"):
        main(["inspect", str(edit_checkpoint(gptq, tmp_path, changes, added))])
    assert message in capsys.readouterr().out


@pytest.mark.parametrize(
    ("removed", "fields", "message"),
    [
        (r"1\.self_attn\.k_proj", {}, "lacks model.layers.1.self_attn.k_proj"),
        (r"layers\.1\.", {}, "lacks layer 1"),
        ("up_proj", {}, "lacks model.layers.0.mlp.experts.0.up_proj"),
        ("^$", dict(moe_intermediate_size=192), "128 rows, but the model's config gives 192"),
    ],
)
def test_the_tensors_are_held_against_the_config(gptq, tmp_path, removed, fields, message):
    tensors = {name: tensor for name, tensor in read_tensors(gptq).items() if not re.search(removed, name)}
    config = json.loads((gptq / "config.json").read_text()) | fields
    assert message in forecast(str(write_checkpoint(tmp_path, config, tensors))).problem


def test_a_layer_of_vllms_needs_its_scale(source, tmp_path):
    name = "model.layers.0.self_attn.o_proj"
    model, _ = FORMATS["w4afp8"].write(source, tmp_path)
    weight = {f"{name}.weight": torch.zeros(256, 256, dtype=torch.float8_e4m3fn)}
    assert (
        f"weight scale of {name}" in forecast(str(edit_checkpoint(model, tmp_path / "fp8", weight))).problem
    )


def test_shards_that_are_missing_or_elsewhere_are_named(gptq, tmp_path):
    model = edit_checkpoint(gptq, tmp_path, {})
    for shard, message in (
        ("second.safetensors", "second.safetensors is missing"),
        ("../other", "outside its folder"),
    ):
        (model / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"x": shard}}))
        assert message in forecast(str(model)).problem


def test_a_size_that_vllm_cannot_use_is_named(gptq):
    assert "4 attention heads among 3 ranks" in forecast(str(gptq), 3).problem


def test_a_folder_that_is_no_model_is_an_error(tmp_path):
    with pytest.raises(SystemExit, match=r"has no config\.json"):
        main(["inspect", str(tmp_path)])
