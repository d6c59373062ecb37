"""Loading: how much memory it takes, and what a damaged checkpoint is told."""

import re
from itertools import accumulate

import pytest
import torch
from safetensors.torch import save_file

from tests.support.compressed import (
    INT8_STATIC,
    edit_checkpoint,
    quantization_config,
    read_tensors,
    write_compressed,
)
from tests.support.models import write_model
from tests.support.plugin import load_model
from vllm_w4a8.report import report

LAYER = "model.layers.1"
EXPERT, K_PROJ = f"{LAYER}.mlp.experts.5.up_proj", f"{LAYER}.self_attn.k_proj"
NORM = f"{LAYER}.input_layernorm.weight"


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoints")
    source = write_model(folder / "float", "qwen3_moe")
    config = quantization_config(inputs=INT8_STATIC)
    return {"float": source, "packed": write_compressed(source, folder / "packed", config)}


@pytest.mark.cpu_mode
@pytest.mark.parametrize(
    ("architecture", "spread"), [("qwen3_moe", False), ("qwen3", False), ("qwen3", True)]
)
def test_peak_memory_is_within_two_float_layers_of_the_final_size(tmp_path, architecture, spread):
    model = write_model(tmp_path, architecture, num_hidden_layers=8, intermediate_size=1024)
    layer = sum(tensor.nbytes for key, tensor in read_tensors(model).items() if ".layers.0." in key)
    if spread:  # no gate/up matrix is whole before the last file
        tensors = {key: tensor.clone() for key, tensor in read_tensors(model).items()}
        save_file(
            {key: tensors.pop(key) for key in list(tensors) if "up_proj" in key}, model / "z.safetensors"
        )
        save_file(tensors, model / "model.safetensors")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as run:
        loaded = load_model(model, dtype="bfloat16")
    events = [event for event in run.profiler.kineto_results.events() if event.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    mapped_files = {file.stat().st_size for file in model.glob("*.safetensors")}
    peak = max(accumulate(change for change in changes if abs(change) not in mapped_files))
    summary = report(loaded)
    assert summary.bytes_held <= peak <= summary.bytes_held + 2 * layer < summary.bytes_unquantized


@pytest.mark.cpu_mode
@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("float", f"{EXPERT}.weight"),
        ("float", f"{K_PROJ}.weight"),
        ("float", f"{LAYER}.mlp.gate.weight"),
        ("packed", f"{EXPERT}.weight_scale"),
        ("packed", f"{EXPERT}.input_scale"),
        ("packed", f"{K_PROJ}.weight_packed"),
        ("packed", f"{LAYER}.input_layernorm.weight"),
    ],
)
def test_a_missing_tensor_is_named(checkpoints, tmp_path, kind, name):
    with pytest.raises(ValueError, match=re.escape(name)):
        load_model(edit_checkpoint(checkpoints[kind], tmp_path, {name: None}))


@pytest.mark.cpu_mode
@pytest.mark.parametrize(
    ("kind", "name", "tensor", "message"),
    [
        ("packed", f"{EXPERT}.weight_scale", torch.ones(128, 4), f"{EXPERT}.weight_scale: expected floats"),
        ("packed", f"{K_PROJ}.weight_shape", torch.tensor([128, 250]), f"{K_PROJ}.weight_shape: it says"),
        ("packed", f"{EXPERT}.input_scale", torch.zeros(1), f"{EXPERT}.input_scale: it must be positive"),
        ("float", f"{EXPERT}.weight", torch.full((128, 256), torch.nan), f"{EXPERT}.weight: it holds NaN"),
        ("float", f"{K_PROJ}.weight", torch.full((128, 256), torch.inf), f"{K_PROJ}.weight: it holds NaN"),
        (
            "packed",
            f"{EXPERT}.weight_scale",
            torch.full((128, 2), torch.inf),
            f"{EXPERT}.weight_scale: it holds",
        ),
        ("packed", NORM, torch.full((256,), torch.nan), f"{NORM}: it holds NaN"),
        ("packed", NORM, torch.ones(255), f"cannot take {NORM}, torch.float32 [255]"),
        ("packed", f"{EXPERT}.qzeros", torch.ones(2), f"{EXPERT}.qzeros is no part of the declared format"),
        ("packed", f"{K_PROJ}.weight_g_idx", torch.zeros(256).int(), f"{K_PROJ}.weight_g_idx: it reorders"),
        ("packed", f"{K_PROJ}.weight_zero_point", torch.ones(128, 2).char(), "these zero points are not"),
        ("packed", f"{K_PROJ}.bias", torch.ones(128), f"has {K_PROJ}.bias, but the model's config has no"),
        (
            "packed",
            f"{LAYER}.mlp.experts.8.down_proj.weight",
            torch.ones(2),
            "experts.8.down_proj is one more",
        ),
        ("packed", f"{LAYER}.adapter.weight", torch.ones(2), "layers.1.adapter"),
        ("float", f"{EXPERT}.qweight", torch.ones(2), f"{EXPERT}.qweight"),
    ],
)
def test_a_damaged_tensor_is_named(checkpoints, tmp_path, kind, name, tensor, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        load_model(edit_checkpoint(checkpoints[kind], tmp_path, {}, added={name: tensor}))


@pytest.mark.cpu_mode
@pytest.mark.parametrize("kind", ["float", "packed"])
def test_a_truncated_shard_is_named(checkpoints, tmp_path, kind):
    shard = edit_checkpoint(checkpoints[kind], tmp_path, {}) / "model.safetensors"
    shard.write_bytes(shard.read_bytes()[:-100])
    with pytest.raises(ValueError, match=r"model\.safetensors is missing, truncated or damaged"):
        load_model(tmp_path)


@pytest.mark.cpu_mode
@pytest.mark.parametrize(
    ("name", "message"),
    [("experts.99.up_proj.weight", "one more expert"), ("experts.0.up_proj.bias", "has no such bias")],
)
def test_a_float_checkpoints_surplus_for_the_experts_is_named(checkpoints, tmp_path, name, message):
    with pytest.raises(ValueError, match=message):
        load_model(
            edit_checkpoint(checkpoints["float"], tmp_path, {}, {f"{LAYER}.mlp.{name}": torch.ones(128)})
        )
