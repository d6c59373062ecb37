"""Quantizing with no data."""

import json
from dataclasses import replace

import pytest
import torch

from tests.support.compressed import config_of, write_checkpoint
from tests.support.quantizer import contents, tensors_of, write_source
from vllm_w4a8 import cli
from vllm_w4a8.generation import calibration
from vllm_w4a8.quantize import output
from vllm_w4a8.quantize.settings import CHATS

SIZES = ["--samples=10", "--length=96"]
ENGINE = ["--enforce-eager", "--gpu-memory-utilization=0.1"]


@pytest.fixture
def source(tmp_path):
    return write_source(tmp_path, "mixtral", num_hidden_layers=1)


def quantize(source, out, *more):
    cli.main(["quantize", str(source), str(out), *SIZES, *map(str, more)])


def test_the_model_writes_chats_that_are_kept_resumed_and_used_again(tmp_path, source, monkeypatch, capfd):
    out, stopped = tmp_path / "out", tmp_path / "stopped"
    quantize(source, out, *ENGINE)
    printed = capfd.readouterr()
    assert "Writing chats" in printed.err and "as it is stored" in printed.err and CHATS in printed.out
    texts = [json.loads(line)["text"] for line in (out / CHATS).read_text().splitlines()]
    assert len(set(texts)) == len(texts) > 10 and all("w10 " in text for text in texts)
    assert not (tmp_path / "out.partial").exists()

    # From here on, an engine would be a fault.
    monkeypatch.setattr(calibration, "in_new_process", lambda *_, **__: pytest.fail("it wrote them again"))
    quantize(source, tmp_path / "again", "--calibration", out / CHATS)
    same = tensors_of(tmp_path / "again")
    assert all(torch.equal(tensor, same[key]) for key, tensor in tensors_of(out).items())

    def write_and_stop(job, file, *rest):
        file.write_bytes((out / CHATS).read_bytes())
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="130"):
        patch.setattr(calibration, "write", write_and_stop)
        quantize(source, stopped)
    with pytest.raises(SystemExit, match="unfinished run that differs in: settings"):
        quantize(source, stopped, "--seed=1")
    quantize(source, stopped)
    assert contents(stopped) == contents(out)

    (out / CHATS).write_text(edited := (out / CHATS).read_text() + '{"text": "w5"}\n')
    with pytest.raises(SystemExit, match=f"cannot show that of {CHATS}"):
        quantize(source, out, "--overwrite")
    quantize(source, out, "--overwrite", "--calibration", out / CHATS)
    assert (out / CHATS).read_text() == edited


@pytest.mark.cpu_mode
def test_chats_go_on_from_the_last_round_to_the_same_bytes(tmp_path, source, monkeypatch):
    from transformers import AutoTokenizer

    job = calibration.Job(source, 0, False, 512, 300, 32, 0, tuple(ENGINE), progress=False)
    tokenizer, whole, cut = AutoTokenizer.from_pretrained(source), tmp_path / "whole", tmp_path / "cut"
    monkeypatch.setattr(calibration, "_ROUND", 3)
    calibration._write(job, whole, tokenizer)
    rows = whole.read_text().splitlines(keepends=True)
    cut.write_text("".join(rows[:3]))
    monkeypatch.setattr(calibration, "in_new_process", lambda call, *arguments, **_: call(*arguments))
    calibration.write(job, cut, tokenizer, {})
    assert len(rows) > 6 and cut.read_text() == whole.read_text()

    monkeypatch.setattr(calibration, "rounds_on_load", lambda job, gpus: True)
    calibration.write(job, rounded := tmp_path / "rounded", tokenizer, {})
    assert rounded.read_text() != whole.read_text()
    with pytest.raises(ValueError, match=r"could not write .*unrecognized arguments: --sampels"):
        calibration.write(replace(job, engine_arguments=("--sampels=3",)), tmp_path / "none", tokenizer, {})


@pytest.mark.gpu
def test_a_model_that_does_not_fit_is_rounded_on_load(source):
    free, job = torch.cuda.mem_get_info()[0], calibration.Job(source, 0, False, 512, 1, 2, 0, (), False)
    sizes = (free // 2, 1), (free, 1), (free, 2)
    found = [calibration.rounds_on_load(replace(job, weight_bytes=size), gpus) for size, gpus in sizes]
    assert found == [False, True, False]


def test_other_settings_discard_unfinished_chats_only_on_request(tmp_path):
    with output.workspace(tmp_path / "out", {"seed": 0}, False) as work:
        work.chats.write_text("{}")
    with output.workspace(tmp_path / "out", {"seed": 0}, False) as work:
        assert work.chats.exists()
    with output.workspace(tmp_path / "out", {"seed": 1}, True) as work:
        assert not work.chats.exists()


def test_what_cannot_work_is_refused_before_an_engine_starts(tmp_path, source):
    def refused(message, *more):
        with pytest.raises(SystemExit, match=message):
            quantize(source, tmp_path / "out", *more)
        assert not list(tmp_path.glob("out*"))

    refused("--columns names columns of --calibration", "--columns", "text")
    refused("--seed is for the chats", "--calibration", tmp_path / "text.txt", "--seed=1")
    refused("unrecognized arguments: -tp 2", "--calibration", tmp_path / "text.txt", "-tp", "2")
    write_checkpoint(source, config_of(source) | {"architectures": ["MixtralModel"]}, tensors_of(source))
    refused("cannot write any. Give --calibration")
