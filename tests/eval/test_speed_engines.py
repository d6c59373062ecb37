"""The speed benchmark's generated models and its engines. Nothing here asserts a time."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import (
    CompressedTensorsConfig,
)

from eval.speed import plan, processes, results
from eval.speed.backends import BACKENDS
from eval.speed.engine import register_loader
from eval.speed.model import checkpoint
from eval.speed.model_config import config_fields
from eval.speed.model_reference import logprobs
from eval.speed.shapes import ENGINE_SUITES
from eval.speed.vllm_setup import engine_arguments
from tests.support.plugin import load_model
from vllm_w4a8.cpu import torch_platform
from vllm_w4a8.layers.linear import W4A8LinearMethod

ROOT = Path(__file__).parents[2]
TINY = [("engine", "tiny"), ("qwen3.5", "tiny-hybrid"), ("glm", "tiny")]


def in_transformers(model):
    tensors = {name: tensor.cpu() for name, tensor in checkpoint(model, BACKENDS["bf16"])}
    for layer in range(model.layers):
        prefix = f"model.layers.{layer}.mlp.experts"
        gate, up, down = (
            torch.stack(
                [tensors.pop(f"{prefix}.{n}.{leaf}_proj.weight") for n in range(model.experts.number)]
            )
            for leaf in ("gate", "up", "down")
        )
        tensors |= {f"{prefix}.gate_up_proj": torch.cat((gate, up), 1), f"{prefix}.down_proj": down}
    built = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config_fields(model)))
    built.load_state_dict(tensors)
    return built.eval()


@pytest.mark.parametrize(("suite", "shape"), TINY)
def test_the_reference_agrees_with_transformers(suite, shape):
    model = ENGINE_SUITES[suite][shape]
    ids = torch.randint(model.vocabulary, (2, 12), generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        expected = in_transformers(model)(ids[:, :-1]).logits.log_softmax(-1).gather(-1, ids[:, 1:, None])
    # Its experts are rounded to bfloat16.
    torch.testing.assert_close(logprobs(model, ids.tolist()).cpu(), expected[..., 0], atol=0.02, rtol=0)


@pytest.mark.cpu_mode
@pytest.mark.parametrize(("suite", "shape", "count"), [(*TINY[1], 16), (*TINY[2], 8)])
def test_stock_gets_fp8_for_the_layers_that_we_round(tmp_path, monkeypatch, suite, shape, count):
    monkeypatch.setattr(torch_platform, "_check_config", lambda _: None)  # it can load what it cannot run
    model, ours, stock = (
        ENGINE_SUITES[suite][shape],
        BACKENDS["ours-int8-8bit"],
        BACKENDS["stock-fp8-attention"],
    )
    engine_arguments(tmp_path, ours, True, **config_fields(model))
    loaded = load_model(tmp_path, ours.options, load_format=register_loader(model, ours), dtype="bfloat16")
    linears = {name: layer for name, layer in loaded.named_modules() if isinstance(layer, LinearBase)}
    rounded = {name for name, layer in linears.items() if isinstance(layer.quant_method, W4A8LinearMethod)}
    assert len(rounded) == count

    config = CompressedTensorsConfig.from_config(stock.model_fields(True)["quantization_config"])
    config.packed_modules_mapping = loaded.packed_modules_mapping
    schemes = {name: config.get_scheme_dict(layer, name) for name, layer in linears.items()}
    formats = {name: scheme["format"] for name, scheme in schemes.items() if scheme}
    assert formats == dict.fromkeys(rounded, "float-quantized")
    stored = (name for name, tensor in checkpoint(model, stock) if tensor.dtype == torch.float8_e4m3fn)
    assert len(list(stored)) == sum(len(model.projections(layer)) for layer in range(model.layers))


@pytest.mark.parametrize(
    ("suite", "shape", "together"),
    [("engine", "qwen3-30b", 3), ("qwen3.5", "qwen3.5-35b", 2), ("glm", "glm-4.5-air-12-layers", 3)],
)
def test_ours_and_stock_take_turns_on_80_gb(suite, shape, together):
    jobs = plan.make_jobs([suite], [], [shape], [1])
    group = processes.next_group([job.gib for job in jobs], 77)
    assert [jobs[place].backend for place in group] == ["ours-int8", "stock", "humming-w4a8-int8"][:together]


def test_int4_attention_gets_no_8_bit_rows():
    jobs = plan.make_jobs(["engine"], [], ["qwen3-30b-int4-attention"], [1])
    assert [job.backend for job in jobs] == ["ours-int8", "stock", "humming-w4a8-int8"]
    with pytest.raises(ValueError, match="ours-int8-8bit cannot give 8 bits"):
        plan.make_jobs(["engine"], ["ours-int8-8bit"], ["qwen3-30b-int4-attention"], [1])


@pytest.mark.slow
@pytest.mark.parametrize(("shape", "norms"), [("tiny", 2), ("tiny-int4-attention", 4)])
def test_engines_are_checked_and_then_sampled_in_turns(tmp_path, shape, norms):
    arguments = [
        "engine",
        "--shapes",
        shape,
        "--backends",
        "ours-int8,ours-int8-unhoisted",
        "--out",
        tmp_path,
    ]
    command = [sys.executable, "-m", "eval.speed", *arguments]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    turns = ["unhoisted" in line for line in done.stdout.splitlines() if ": sample," in line]
    assert turns == [False, True] * 7
    rows = results.read(tmp_path)["engine"]["rows"]
    assert [row["norms_hoisted"] for row in rows] == [norms, 0]
    assert all(0 < row["error"] < 0.2 and len(row["samples"]["batch_1_ms"]) == 7 for row in rows)


@pytest.mark.slow
@pytest.mark.parametrize("suite", ["engine", "qwen3.5", "glm"])
def test_the_8_bit_row_rounds_attention_and_the_head(tmp_path, suite):
    arguments = [suite, "--shapes=tiny", "--backends=ours-int8-8bit", "--rounds=1", "--out", tmp_path]
    done = subprocess.run([sys.executable, "-m", "eval.speed", *arguments], cwd=ROOT, capture_output=True)
    assert done.returncode == 0, done.stdout + done.stderr
    [row] = results.read(tmp_path)[suite]["rows"]
    assert 0 < row["error"] < 0.3 and len(row["samples"]["batch_1_ms"]) == 1
    assert all("INT8" in runs for kind in ("attention", "head") for runs in row["layers"][kind])
