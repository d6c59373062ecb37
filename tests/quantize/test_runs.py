"""The command: interruptions, memory and bad input."""

import json
import shutil
import signal
import subprocess
import sys

import pytest
import torch
from safetensors.torch import save_file

from tests.support.compressed import config_of
from tests.support.quantizer import SIZES, contents, run, tensors_of, write_source
from vllm_w4a8 import cli
from vllm_w4a8.quantize import Settings, output

# Kills itself between saving the third layer and recording that it has.
_KILLED = """
import os, signal, sys
from vllm_w4a8 import cli
def kill(event, arguments):
    if event == "os.rename" and os.path.basename(arguments[1]) == "state.safetensors":
        if os.path.exists(os.path.dirname(arguments[1]) + "/checkpoint/model-00003-of-00005.safetensors"):
            os.kill(os.getpid(), signal.SIGKILL)
sys.addaudithook(kill)
cli.main(sys.argv[1:])
"""


@pytest.fixture
def source(tmp_path):
    return write_source(tmp_path, "mixtral", num_hidden_layers=1)


def command(source, out, *more):
    sizes = [f"--{name}={value}" for name, value in SIZES.items()]
    return [
        "quantize",
        str(source),
        str(out),
        "--calibration",
        str(source.parent / "text.txt"),
        *sizes,
        *more,
    ]


def test_a_killed_run_resumes_to_the_same_bytes(tmp_path, capsys, monkeypatch):
    source, out = write_source(tmp_path, "granitemoe", num_hidden_layers=4), tmp_path / "out"
    monkeypatch.setenv("OMP_NUM_THREADS", str(torch.get_num_threads()))
    arguments = command(source, out, "--static-inputs", "int8")
    killed = subprocess.run([sys.executable, "-c", _KILLED, *arguments], capture_output=True, text=True)
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    assert not out.exists() and not list(tmp_path.glob("out.partial/**/config.json"))
    for name in "other", "cut":
        shutil.copytree(tmp_path / "out.partial", tmp_path / f"{name}.partial")

    with pytest.raises(SystemExit, match="unfinished run that differs in: settings"):
        cli.main(command(source, out))
    cli.main(arguments)
    printed = capsys.readouterr()
    assert "Resuming" in printed.err and "2/4" in printed.err and "1/4" not in printed.err
    assert "failed factorizations: 0" in printed.out and not (tmp_path / "out.partial").exists()
    run(source, tmp_path / "whole", static_inputs="int8")
    assert contents(out) == contents(tmp_path / "whole")

    shard = next((tmp_path / "cut.partial").glob("checkpoint/model-00002-*"))
    shard.write_bytes(shard.read_bytes()[:-100])
    with pytest.warns(UserWarning, match="model-00002.* is missing or cut short"):
        run(source, tmp_path / "cut", static_inputs="int8")
    assert contents(tmp_path / "cut") == contents(out)

    run(source, tmp_path / "other", overwrite=True)
    assert not any("input_scale" in key for key in tensors_of(tmp_path / "other"))


def test_a_folder_that_appears_during_the_run_is_kept(tmp_path, source, monkeypatch):
    out, save = tmp_path / "out", output.Workspace.save_state

    def save_and_intrude(*arguments):
        save(*arguments)
        shutil.copytree(source, out)

    monkeypatch.setattr(output.Workspace, "save_state", save_and_intrude)
    with pytest.raises(FileExistsError, match="not this quantizer's"):
        run(source, out, overwrite=True)
    assert contents(out) == contents(source)


def test_large_hidden_states_are_not_saved_after_every_layer(tmp_path):
    with output.workspace(tmp_path / "out", {}, False) as work:
        work.save_shard(0, 1, {"a": torch.ones(1)})
        work.save_state(torch.ones(4), [[]])
        work.save_state(torch.empty(2**32, device="meta"), [[], []])
        hidden = torch.zeros(4)
        assert work.restore(hidden, 1) == [[]] and hidden.sum() == 4


def test_two_runs_cannot_share_an_output(tmp_path, source):
    with output.workspace(tmp_path / "out", {}, False), pytest.raises(FileExistsError, match="another run"):
        run(source, tmp_path / "out", overwrite=True)


def test_memory_does_not_grow_with_depth(tmp_path):
    def peak(layers):
        source = write_source(tmp_path / str(layers), "mixtral", num_hidden_layers=layers)
        with torch.profiler.profile(profile_memory=True) as profile:
            run(source, source.parent / "out", samples=2)
        events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
        mapped = (source / "model.safetensors").stat().st_size  # address space, of which one layer is read
        events = [e for e in events if abs(e.nbytes()) != mapped]
        return torch.tensor([e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())]).cumsum(0).max()

    assert 2**22 < peak(8) < 1.05 * peak(2)


_W1 = "model.layers.0.block_sparse_moe.experts.2.w1.weight"


@pytest.mark.parametrize(
    "tensor, message",
    [
        (None, f"has no tensor {_W1}"),
        (torch.zeros(8, 256), rf"{_W1} is torch.float32 \[8, 256\], but .* \[256, 256\]"),
        (torch.full((256, 256), torch.inf), f"{_W1} holds NaN or infinity"),
    ],
)
def test_a_bad_tensor_is_named(tmp_path, source, tensor, message):
    tensors = {
        key: value.clone() for key, value in (tensors_of(source) | {_W1: tensor}).items() if value is not None
    }
    save_file(tensors, source / "model.safetensors")
    with pytest.raises(SystemExit, match=message):
        cli.main(command(source, tmp_path / "out"))
    assert not (tmp_path / "out").exists()


def test_bad_models_and_settings(tmp_path, source):
    def refused(message, *more, model=source):
        with pytest.raises(SystemExit, match=message):
            cli.main(command(model, tmp_path / "out", *more))

    refused("is not a folder", model=tmp_path / "absent")
    refused("takes 512 tokens at most", "--length=600")
    refused("samples must be a whole number", "--samples=0")
    refused("leave out group_size", "--weights=nvfp4", "--group-size=64")
    refused("must be cpu, cuda", "--device=tpu")
    refused("finds no GPU cuda:99", "--device=cuda:99")
    for path in source.glob("tokenizer*"):
        path.unlink()
    refused("has no tokenizer")
    config = config_of(source)
    for change, message in (
        ({"model_type": "gpt2"}, "cannot take 'gpt2'"),
        ({"quantization_config": {"quant_method": "gptq", "bits": 4}}, "already"),
    ):
        (source / "config.json").write_text(json.dumps(config | change))
        refused(message)
    (source / "config.json").write_text(json.dumps(config))
    (source / "model.safetensors").write_bytes((source / "model.safetensors").read_bytes()[:-100])
    refused("truncated or damaged")
    with pytest.raises(ValueError, match="'int4', 'nvfp4', not 'int3'"):
        Settings(weights="int3")
