"""What a checkpoint or a tuning file says cannot hang the loader, fill memory or lead out of its folder."""

import json
import os
import subprocess
import sys

import pytest
import torch
from safetensors.torch import save_file

from tests.support.compressed import FP8_STATIC, quantization_config, read_tensors
from tests.support.formats import FORMATS, GPTQ
from tests.support.models import write_model
from tests.support.plugin import load_model
from vllm_w4a8.checkpoints.checkpoint import Checkpoint
from vllm_w4a8.checkpoints.formats import format_of
from vllm_w4a8.checkpoints.formats.patterns import Patterns
from vllm_w4a8.checkpoints.headers import Header, read_headers
from vllm_w4a8.kernels.tuning import files as tuning_files

INDEX = "model.safetensors.index.json"
EXPERTS = "model.layers.10.mlp.experts"
MODULE = f"{EXPERTS}.100.gate_proj"
BACKTRACKING = r"(?:(?:.?){40}){40}\d\d$"

WITH_PATTERN = {
    "targets": lambda text: quantization_config(targets=[f"re:{text}"]),
    "ignore": lambda text: quantization_config(ignore=[f"re:{text}"]),
    "dynamic": lambda text: GPTQ | dict(dynamic={f"-:{text}": {}}),
    "extra_config": lambda text: FORMATS["auto-round"].config | dict(extra_config={text: dict(bits=16)}),
}


@pytest.mark.parametrize("field", WITH_PATTERN)
@pytest.mark.parametrize(
    ("text", "message"),
    [
        (BACKTRACKING, "take too long to match"),
        ("((a{999}){999}){999}", "too large"),
        ("(" * 40 + "a" + ")+" * 40, "too large"),
        ("(?x)((a{9 99}){9 99}){9 99}", "unsupported extension"),
        ("(?R)", "unsupported extension"),
        ("(" * 999 + ")" * 999, "invalid pattern"),
    ],
    ids=["backtracking", "counted", "nested", "verbose", "recursive", "deep"],
)
def test_a_costly_pattern_is_refused(monkeypatch, field, text, message):
    monkeypatch.setattr(Patterns, "MOST_SECONDS_EACH", 0.02)
    with pytest.raises(ValueError, match=message):
        format_of(WITH_PATTERN[field](text)).covers(MODULE)


def test_a_list_of_patterns_has_one_budget_for_all_modules(monkeypatch):
    patterns = Patterns(rf".*\.{number}\.never" for number in range(200))
    monkeypatch.setattr(Patterns, "MOST_SECONDS", patterns.seconds + 0.02)
    with pytest.raises(ValueError, match="take too long to match"):
        for number in range(10**6):
            patterns(f"{EXPERTS}.{number}.gate_proj")


def test_the_patterns_that_configs_have_are_matched():
    texts = [r"(?!.*experts).*_proj$", r"(?i).*\.(?:[0-9]{1,2})\.MLP\.gate$", r".*(?<=\.)(gate|up)_proj"]
    names = "model.layers.3.self_attn.o_proj", "model.layers.10.mlp.gate", MODULE, "lm_head"
    assert list(map(Patterns(texts), names)) == [0, 1, 2, None]
    assert list(map(Patterns.globs(["*.mlp.gate", "*layers.[0-9].*"]), names)) == [1, 0, None, None]
    assert list(map(Patterns.containing(["mlp.gate", "head"]), names)) == [None, 0, None, 1]


def test_vllms_own_methods_get_no_pattern():
    marker = "re:.*(marker)?"
    groups = {"all": dict(targets=[marker], weights=FP8_STATIC, format="float-quantized")}
    for config in (
        quantization_config(ignore=[marker]) | dict(config_groups=groups, kv_cache_scheme=FP8_STATIC),
        GPTQ | dict(bits=8, dynamic={marker: {}}, modules_in_block_to_quantize=[[marker]]),
        dict(quant_method="fp8", ignored_layers=[marker], modules_to_not_convert=[marker]),
        dict(quant_method="modelopt", quant_algo="FP8", kv_cache_quant_algo="FP8", exclude_modules=[marker]),
    ):
        form = format_of(config)
        assert "marker" not in repr([form.scheme(MODULE).config, form.kv_cache])


@pytest.mark.parametrize(
    ("layers", "shape", "message"),
    [
        (1, (2**40, 0, 8), "cannot hold experts"),
        (1, (10**8, 1, 1), "more experts than any model has"),
        (10**4, (4096, 1, 1), "more experts than any model has"),
        (1, (10**8, 1), "is not 3-D"),
    ],
)
def test_small_tensors_cannot_stand_for_countless_experts(layers, shape, message):
    headers = {f"layers.{n}.experts.down_proj.qweight": Header(torch.int32, shape) for n in range(layers)}
    with pytest.raises(ValueError, match=message):
        Checkpoint(GPTQ, headers)


@pytest.fixture
def folder(tmp_path):
    """An empty model folder, and beside it a shard in `blobs`."""
    for name in "model", "blobs":
        (tmp_path / name).mkdir()
    save_file({"x": torch.zeros(2)}, tmp_path / "blobs" / "shard")
    return tmp_path / "model"


def headers_of(folder, shard):
    (folder / INDEX).write_text(json.dumps({"weight_map": {"x": shard}}))
    return read_headers(str(folder))


def test_an_index_cannot_lead_out_of_its_folder(folder):
    (folder / "door").symlink_to(folder.parent / "blobs")
    for shard in "../blobs/shard", str(folder.parent / "blobs" / "shard"), "door/shard", "a\0b":
        with pytest.raises(ValueError, match="outside its folder"):
            headers_of(folder, shard)


@pytest.mark.parametrize("shard", ["model.safetensors", "tensors/model.safetensors"])
def test_a_shard_may_be_a_link_as_in_the_hubs_cache(folder, shard):
    (folder / shard).parent.mkdir(exist_ok=True)
    (folder / shard).symlink_to(folder.parent / "blobs" / "shard")
    assert headers_of(folder, shard) == {"x": Header(torch.float32, (2,))}


def test_an_index_without_its_shards_leaves_the_config_to_decide(folder):
    assert headers_of(folder, "model.safetensors") == {}


@pytest.mark.parametrize("name", [INDEX, "model.safetensors"])
def test_a_pipe_is_not_waited_for(folder, name):
    os.mkfifo(folder / name)
    with pytest.raises(ValueError, match=name):
        read_headers(str(folder))
    with pytest.raises(ValueError, match="cannot use the tuning file"):
        tuning_files.read(folder / name)


@pytest.mark.parametrize(
    ("tiles", "message"),
    [
        ([], "a tile of the right kind"),
        ([dict(kind="triton", tokens=16, channels=64, warps=4, stages=2)], "a tile of the right kind"),
        ([dict(kind="triton", tokens=16, channels=64, warps=3, stages=2)], "is not a tile"),
        (
            [dict(kind="hopper", tokens=256, warp_groups=2, slabs=2, gather_warps=3, resident=4)],
            "is not a tile",
        ),
    ],
)
def test_a_tile_that_could_not_run_is_refused(tmp_path, tiles, message):
    layers = {"sm90x132 int8 hopper:1x64x128/128": [dict(rows=1, tiles=tiles)]}
    (path := tmp_path / "tuned.json").write_text(json.dumps(dict(version=1, layers=layers)))
    with pytest.raises(ValueError, match=message):
        tuning_files.read(path)


@pytest.mark.cpu_mode
def test_pickled_weights_are_refused(tmp_path):
    model = write_model(tmp_path, "qwen3")
    torch.save(read_tensors(model), model / "pytorch_model.bin")
    (model / "model.safetensors").unlink()
    with pytest.raises(ValueError, match=r"has pytorch_model\.bin in place of safetensors"):
        load_model(model)
    with pytest.raises(ValueError, match="does not unpickle weights, as --load-format pt"):
        load_model(model, load_format="pt")
    assert load_model(model, load_format="dummy").config.model_type == "qwen3"


def test_fuzzed_input_is_read_or_clearly_refused(tmp_path, pytestconfig):
    command = [
        sys.executable,
        "-m",
        "tests.stress.fuzz",
        "--cases",
        "1000",
        "--output",
        tmp_path / "fuzz.json",
    ]
    done = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    outcomes = json.loads((tmp_path / "fuzz.json").read_text())["outcomes"]
    assert len(outcomes) == 6 and min(outcomes.values()) > 20  # each reader both reads and refuses
