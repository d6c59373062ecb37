"""What the quantizer takes from its source's folder, and what it leaves alone in its output's."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save, save_file

from tests.support.compressed import config_of
from tests.support.float_formats import FP4_FORMATS, FP8_FORMATS
from tests.support.formats import PROJECTIONS
from tests.support.quantizer import contents, put, run, tensors_of, write_source
from vllm_w4a8.quantize import Settings, quantize, swap
from vllm_w4a8.quantize.target import REPORT

SMALL = dict(samples=2, length=16)
MINE = {
    ".git/HEAD": b"ref",
    "README.md": b"my card",
    "notes/a.txt": b"w3 w4 " * 50,
    "adapter.safetensors": b"x",
}


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("first")
    sizes = dict(num_hidden_layers=1, hidden_size=64, intermediate_size=64)
    put(
        source := write_source(folder, "llama", **sizes),
        {"README.md": b"card", "1_Pooling/config.json": b"{}"},
    )
    run(source, folder / "out", **SMALL)
    return folder


@pytest.fixture
def source(first_run, tmp_path):
    return shutil.copytree(first_run, tmp_path, dirs_exist_ok=True) / "model"


@pytest.fixture
def out(source):
    return source.parent / "out"


def again(source, out):
    return run(source, out, overwrite=True, group_size=32, **SMALL)


def test_overwrite_replaces_its_own_files_and_no_others(source, out):
    put(out, mine := MINE | {"generation_config.json": b'{"top_k": 3}'})
    before = contents(out)
    with pytest.raises(FileExistsError, match="--overwrite"):
        run(source, out, **SMALL)
    with pytest.raises(ValueError, match="need"):
        run(source, out, overwrite=True, samples=100, length=200)
    assert contents(out) == before
    shutil.rmtree(source / "1_Pooling")
    for size in 32, 64:
        with pytest.warns(UserWarning, match="your README.md, generation_config.json stayed"):
            report = quantize(
                source, out, out / "notes/a.txt", Settings(group_size=size, **SMALL), overwrite=True
            )
        assert report == json.loads((out / REPORT).read_text()) and report["settings"]["group_size"] == size
        tensors = load_file(out / "model-00001-of-00002.safetensors")
        assert tensors["model.layers.0.mlp.up_proj.weight_scale"].shape == (64, 64 // size)
        assert contents(out).items() >= mine.items()
    assert contents(out).keys() == before.keys() - {"1_Pooling/config.json"}
    assert not (out / "1_Pooling").exists() and not out.with_suffix(".partial").exists()


def test_calibration_data_stays_even_if_the_quantizer_copied_it(source, out):
    put(source, {"rows.jsonl": (rows := b'{"Body": "w3 w4"}\n' * 20)})
    again(source, out)
    (source / "rows.jsonl").unlink()
    report = quantize(source, out, out / "rows.jsonl", Settings(**SMALL), overwrite=True)
    assert contents(out)["rows.jsonl"] == rows and report["columns_used"] == ["Body"]


@pytest.mark.parametrize(
    "files, message",
    [
        ({"config.json": b"{}"}, "cannot show that of config.json"),
        ({"model-00001-of-00002.safetensors": b"edited"}, "cannot show that of model-00001"),
        ({REPORT: b'{"tool": "other", "files": {}}'}, "not this quantizer's"),
        ({REPORT: b"[1"}, "not this quantizer's"),
        ({"../out.partial/mine.txt": b"keep"}, "not this quantizer's"),
        ({"../out.partial/run.json": b'{"tool": "other"}'}, "not this quantizer's"),
    ],
)
def test_what_is_in_the_way_is_named_and_kept(source, out, files, message):
    put(out, files)
    before = contents(out.parent)
    with pytest.raises(FileExistsError, match=message):
        again(source, out)
    assert contents(out.parent) == before


def test_the_source_is_never_the_output(source):
    for folder in source, source.parent:
        with pytest.raises(ValueError, match="holds the model"):
            again(source, folder)


@pytest.mark.parametrize("in_order", [True, False])
def test_an_output_whose_report_lists_no_files(source, out, in_order):
    report = json.loads((out / REPORT).read_text())
    (out / REPORT).write_text(json.dumps({key: report[key] for key in report.keys() - {"files"}}))
    order = [*sorted(out.glob("model-*")), *out.glob("[tg]*"), *out.glob("*index.json"), out / REPORT]
    for step, path in enumerate([*order, out / "config.json"]):
        os.utime(path, ns=(0, 10**9 + (step if in_order else -step)))
    put(out, MINE)
    put(source, changed := {"generation_config.json": b"{}"})
    if not in_order:
        with pytest.raises(FileExistsError, match=r"cannot show that of generation_config\.json\. Move"):
            again(source, out)
        (out / "generation_config.json").unlink()
    with pytest.warns(UserWarning, match="README.md stayed"):
        assert again(source, out)["settings"]["group_size"] == 32
    assert contents(out).items() >= (MINE | changed).items()


@pytest.mark.parametrize("killed", [False, True])
def test_a_failure_while_files_are_exchanged_loses_nothing(source, out, monkeypatch, killed):
    put(out, {".git/HEAD": b"ref"})
    before, rename, undo = contents(out), Path.rename, swap.Swap.undo

    def fail_at_the_last_file(path, target):
        if path.parent.name == "checkpoint" and path.name == "config.json":
            monkeypatch.setattr(swap.Swap, "undo", (lambda self: None) if killed else undo)
            raise OSError("the disk is gone")
        return rename(path, target)

    monkeypatch.setattr(Path, "rename", fail_at_the_last_file)
    with pytest.raises(OSError, match="the disk is gone"):
        again(source, out)
    monkeypatch.undo()
    assert (out / "config.json").exists() != killed
    with pytest.raises(FileExistsError, match="--overwrite"):
        run(source, out, **SMALL)
    assert contents(out) == before
    assert again(source, out)["settings"]["group_size"] == 32 and contents(out).keys() == before.keys()


@pytest.mark.parametrize("from_the_hub", [False, True])
def test_everything_but_the_old_weights_comes_along(source, out, monkeypatch, from_the_hub):
    weights, dense = (source / "model.safetensors").read_bytes(), save({"linear.weight": torch.ones(4, 4)})
    wanted = {
        "2_Dense/model.safetensors": dense,
        "2_Dense/pytorch_model.bin": b"own",
        "sparse_linear.pt": b"own",
    }
    wanted |= {"projector.safetensors": dense, "assets/a/logo.png": b"png", ".gitattributes": b"lfs"}
    copies = [
        "pytorch_model.bin",
        "consolidated.safetensors",
        "model.fp16.safetensors",
        "weights.pt",
        "a.gguf",
    ]
    copies += ["original/consolidated.00.pth", "onnx/model.onnx", "old/weights.safetensors", ".git/lfs/a"]
    copies += [".cache/a", "__pycache__/a.pyc", "checkpoint-500/model.safetensors"]
    put(source, wanted | dict.fromkeys(copies, weights))
    expected = contents(out).keys() | wanted.keys()
    shutil.move(out, source / "earlier")
    name, target = source, source / "inside"
    if from_the_hub:
        repo, commit, name, target = source.parent / "hub/models--me--tiny", "a" * 40, "me/tiny", out
        put(repo, {"refs/main": commit.encode()})
        shutil.copytree(source, repo / "snapshots" / commit, copy_function=os.symlink)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(repo.parent))
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    for _ in range(2):
        quantize(name, target, source.parent / "text.txt", Settings(**SMALL), overwrite=True)
        assert contents(target).keys() == expected and contents(target).items() >= wanted.items()
    assert not any(path.is_symlink() for path in target.rglob("*"))
    index = json.loads((target / "model.safetensors.index.json").read_text())
    assert "linear.weight" not in index["weight_map"]


_UP, _FP8 = "model.layers.0.mlp.up_proj", torch.ones(64, 64).to(torch.float8_e4m3fn)


@pytest.mark.parametrize(
    "tensors, files, sign",
    [
        ({}, {"hf_quant_config.json": b'{"quantization": {"quant_algo": "FP8"}}'}, "its config says so"),
        ({f"{_UP}.weight": _FP8}, {}, "up_proj does not hold"),
        ({f"{_UP}.weight_scale": torch.ones(())}, {}, "up_proj has .* weight_scale"),
        ({f"{_UP}.input_scale": torch.ones(())}, {}, "up_proj has .* input_scale"),
    ],
)
def test_a_quantized_source_is_refused_whatever_its_config_says(source, tensors, files, sign):
    assert "quantization_config" not in config_of(source)
    save_file({k: t.clone() for k, t in (tensors_of(source) | tensors).items()}, source / "model.safetensors")
    put(source, files)
    with pytest.raises(ValueError, match=f"quantized already: .*{sign}"):
        run(source, source.parent / "new", **SMALL)


@pytest.mark.parametrize("name", FP8_FORMATS)
def test_an_fp8_source_gives_what_its_floats_give(tmp_path, name):
    floats = write_source(tmp_path, "qwen3_moe", num_hidden_layers=1, num_experts=4)
    model, twin = FP8_FORMATS[name].of(PROJECTIONS).write(floats, tmp_path / "fp8")
    save_file({key: t.bfloat16() for key, t in tensors_of(twin).items()}, twin / "model.safetensors")
    put(model, {"hf_quant_config.json": json.dumps(config_of(model)["quantization_config"]).encode()})
    shutil.copy(tmp_path / "text.txt", tmp_path / "fp8")
    for folder in model, twin:
        for file in (*floats.glob("tokenizer*"), *floats.glob("*.jinja")):
            shutil.copy(file, folder)
        run(folder, tmp_path / f"out-{folder.name}", **SMALL)
    ours, expected = tensors_of(tmp_path / "out-model"), tensors_of(tmp_path / "out-twin")
    assert ours.keys() == expected.keys() and all(torch.equal(ours[key], expected[key]) for key in ours)
    assert config_of(tmp_path / "out-model") == config_of(tmp_path / "out-twin")
    assert not (tmp_path / "out-model/hf_quant_config.json").exists()


def test_an_fp4_source_is_not_rounded_again(source):
    model, _ = FP4_FORMATS["modelopt-nvfp4"].write(source, source.parent / "fp4")
    with pytest.raises(ValueError, match=r"quantized already: .* is NVFP4"):
        quantize(model, source.parent / "new", source.parent / "text.txt", Settings(**SMALL))
