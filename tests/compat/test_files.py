"""Under the flag, a checkpoint's files are those that vLLM's own loader finds, wherever they are."""

import json
import shutil
import sys
import time
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file
from vllm.config import LoadConfig

from tests.support.compressed import read_tensors, write_checkpoint
from tests.support.formats import FORMATS
from tests.support.hub import serving
from tests.support.models import write_model
from tests.support.plugin import engine_config, load_model
from vllm_w4a8.checkpoints.headers import read_headers
from vllm_w4a8.compat.files import find_checkpoint, find_declared, find_headers
from vllm_w4a8.report import report

pytestmark = pytest.mark.cpu_mode

INDEX = "model.safetensors.index.json"
OLDER = dict(bits=4, group_size=128, sym=True, damp_percent=0.01, model_file_base_name="gptq_model-4bit-128g")
WITH_AND_WITHOUT = pytest.mark.parametrize("download", [False, True], ids=["headers", "download"])


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda seconds: None)  # between retries
    with serving(tmp_path / "cache") as hub:
        yield hub


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("float"), "qwen3_moe", num_experts=2, num_hidden_layers=1)


@pytest.fixture(scope="module")
def packed(source, tmp_path_factory):
    return FORMATS["gptq-symmetric"].write(source, tmp_path_factory.mktemp("gptq"))[0]


@pytest.fixture
def older(packed, tmp_path):
    """As AutoGPTQ left it."""
    config = json.loads((packed / "config.json").read_text())
    del config["quantization_config"]
    folder = write_checkpoint(tmp_path / "older", config, read_tensors(packed))
    (folder / "model.safetensors").rename(folder / "gptq_model-4bit-128g.safetensors")
    (folder / "quantize_config.json").write_text(json.dumps(OLDER))
    return folder


def place(model):
    """The fields of a `ModelConfig` that say where its files are."""
    return SimpleNamespace(model=str(model), model_weights="", revision=None, hf_token=None)


def found(model, download, **load):
    return set(find_headers(place(model), LoadConfig(**load), download))


def with_files(folder, *names, indexed=()):
    """Each file holds one tensor, which has the file's name."""
    for name in (*names, *indexed):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        save_file({name: torch.zeros(2)}, folder / name)
    if indexed:
        (folder / INDEX).write_text(json.dumps({"weight_map": {name: name for name in indexed}}))
    return folder


def weights_fetched(hub):
    return {name for name, count in hub.downloads.items() if count and not name.endswith(".json")}


def assert_same(model, expected):
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)


SHARDS = ("model-1.safetensors", "tensors/model-2.safetensors")
MISTRAL = "consolidated.safetensors"


@WITH_AND_WITHOUT
@pytest.mark.parametrize("on_hub", [False, True], ids=["folder", "hub"])
@pytest.mark.parametrize(
    ("others", "load_format", "expected"),
    [(["stale.safetensors"], "auto", SHARDS), ([MISTRAL], "auto", [MISTRAL]), ([MISTRAL], "hf", SHARDS)],
)
def test_the_headers_are_those_of_one_layout(hub, tmp_path, download, on_hub, others, load_format, expected):
    folder = with_files(tmp_path / "model", *others, indexed=SHARDS)
    assert found(hub.publish(folder) if on_hub else folder, download, load_format=load_format) == {*expected}
    assert weights_fetched(hub) == ({*expected} if download and on_hub else set())


@WITH_AND_WITHOUT
def test_a_snapshot_may_have_mistrals_file_and_only_the_index_of_transformers(tmp_path, download):
    folder = with_files(tmp_path, MISTRAL, indexed=SHARDS)
    for shard in SHARDS:
        (folder / shard).unlink()
    assert found(folder, download) == {MISTRAL}
    assert read_headers(str(folder)) == {}


def test_mistrals_layout_has_its_own_config(tmp_path):
    folder, own, other = with_files(tmp_path, MISTRAL), dict(format="own"), dict(format="other")
    (folder / "params.json").write_text(json.dumps(dict(quantization=own)))
    (folder / "config.json").write_text(json.dumps(dict(quantization_config=other)))
    assert find_declared(place(folder), LoadConfig(), {}) == own
    assert find_declared(place(folder), LoadConfig(load_format="hf"), {}) == other


@WITH_AND_WITHOUT
def test_ignored_files_are_left_out(hub, tmp_path, download):
    repo = hub.publish(with_files(tmp_path / "model", "model.safetensors", "extra.safetensors"))
    assert found(repo, download, ignore_patterns=["extra*"]) == {"model.safetensors"}


def test_dummy_weights_fetch_only_headers(hub, tmp_path):
    repo = hub.publish(with_files(tmp_path / "model", indexed=SHARDS))
    assert found(repo, True, load_format="dummy") == {*SHARDS} and not weights_fetched(hub)


def test_a_header_that_fails_once_is_asked_for_again(hub, tmp_path):
    repo = hub.publish(with_files(tmp_path / "model", indexed=SHARDS))
    hub.faults = {SHARDS[0]: [429], SHARDS[1]: [503]}
    assert found(repo, False) == {*SHARDS} and not any(hub.faults.values())


def test_a_hub_that_is_down_does_not_look_like_a_model_without_headers(hub, tmp_path):
    repo = hub.publish(with_files(tmp_path / "model", "model.safetensors"))
    hub.stop()
    with pytest.raises(OSError, match=f"cannot reach {repo}"):
        found(repo, False, load_format="hf")


def test_cached_weights_are_found_while_the_hub_is_down(hub, tmp_path):
    repo = hub.publish(with_files(tmp_path / "model", indexed=SHARDS))
    before = found(repo, True)
    hub.stop()
    assert found(repo, True) == before == {*SHARDS}


def test_pickles_on_the_hub_are_refused(hub, tmp_path):
    repo = hub.publish(with_files(tmp_path / "pickled", "pytorch_model.bin"))
    with pytest.raises(ValueError, match=r"has pytorch_model\.bin in place of safetensors"):
        found(repo, True)
    assert not weights_fetched(hub)


@pytest.mark.parametrize("elsewhere", [False, True], ids=["cache", "download-dir"])
def test_autogptqs_files_serve_on_the_first_start(hub, packed, older, tmp_path, elsewhere):
    folder = tmp_path / ("downloads" if elsewhere else "cache")
    model = load_model(hub.publish(older), download_dir=str(folder) if elsewhere else None)
    assert_same(model, load_model(packed))
    assert hub.downloads["gptq_model-4bit-128g.safetensors"] == 1 == len([*folder.rglob("gptq_model*")])


def test_modelscope_is_asked_in_place_of_the_hub(hub, packed, older, tmp_path, monkeypatch):
    def snapshot_download(model_id, cache_dir, allow_patterns, **unused):
        (folder := tmp_path / "modelscope").mkdir(exist_ok=True)
        for file in older.glob(*allow_patterns or ["*"]):
            shutil.copy(file, folder)
        return str(folder)

    files = [dict(Path=file.name) for file in older.iterdir()]
    api = SimpleNamespace(login=lambda token: None, get_model_files=lambda **unused: files)
    monkeypatch.setitem(sys.modules, "modelscope.hub.api", SimpleNamespace(HubApi=lambda: api))
    client = SimpleNamespace(snapshot_download=snapshot_download)
    monkeypatch.setitem(sys.modules, "modelscope.hub.snapshot_download", client)
    monkeypatch.setenv("VLLM_USE_MODELSCOPE", "true")
    model = place(hub.publish(older))
    assert find_headers(model, LoadConfig(), False) == {} and not [*tmp_path.glob("modelscope/gptq*")]
    checkpoint = find_checkpoint(model, LoadConfig(), None, True)
    assert (checkpoint.format_name, checkpoint.headers) == ("gptq", read_headers(str(packed)))
    assert hub.requests == 0


def test_object_storage_shows_which_experts_are_calibrated(hub, source, tmp_path, monkeypatch):
    pytest.importorskip("runai_model_streamer_s3")
    monkeypatch.setenv("VLLM_ASSETS_CACHE", str(tmp_path / "assets"))
    folder, _ = FORMATS["w4afp8"].write(source, tmp_path)
    uri = f"s3://{hub.publish(folder)}"
    config = engine_config(uri)
    assert find_headers(config.model_config, config.load_config, False) == read_headers(str(folder))
    assert not weights_fetched(hub)
    model = load_model(uri)
    assert "x FP8 (static)" in next(iter(report(model).layers["routed experts"]))
    assert_same(model, load_model(folder))
    assert_same(model, load_model(folder, load_format="runai_streamer"))
