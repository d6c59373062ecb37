"""Loading: how much memory it takes, how shards are cut, and what a damaged checkpoint is told."""

import re
from itertools import accumulate

import pytest
import torch

from tests.support.compressed import (
    INT8_STATIC,
    compress,
    edit_checkpoint,
    quantization_config,
    read_tensors,
    write_compressed,
)
from tests.support.models import write_model
from tests.support.plugin import load_model
from vllm_w4a8.checkpoints import reader_for
from vllm_w4a8.checkpoints.scheme import Kind, Role, Site
from vllm_w4a8.options import Options
from vllm_w4a8.report import report
from vllm_w4a8.staging import Columns, Staging

LAYER = "model.layers.1"
EXPERT, K_PROJ = f"{LAYER}.mlp.experts.5.up_proj", f"{LAYER}.self_attn.k_proj"


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoints")
    source = write_model(folder / "float", "qwen3_moe")
    config = quantization_config(inputs=INT8_STATIC)
    return {"float": source, "packed": write_compressed(source, folder / "packed", config)}


@pytest.mark.cpu_mode
@pytest.mark.parametrize("architecture", ["qwen3_moe", "qwen3"])
def test_peak_memory_is_within_two_float_layers_of_the_final_size(tmp_path, architecture):
    model = write_model(tmp_path, architecture, num_hidden_layers=8, intermediate_size=1024)
    layer = sum(tensor.nbytes for key, tensor in read_tensors(model).items() if ".layers.0." in key)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as run:
        loaded = load_model(model, dtype="bfloat16")
    events = [event for event in run.profiler.kineto_results.events() if event.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    mapped_file = (model / "model.safetensors").stat().st_size
    peak = max(accumulate(change for change in changes if abs(change) != mapped_file))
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
        ("packed", f"{EXPERT}.input_scale", torch.zeros(1), f"{LAYER}.mlp.experts: every input_scale"),
        ("float", f"{EXPERT}.weight", torch.full((128, 256), torch.nan), f"{LAYER}.mlp.experts: the weights"),
        ("float", f"{K_PROJ}.weight", torch.full((128, 256), torch.inf), "qkv_proj: the weights"),
    ],
)
def test_a_damaged_tensor_is_named(checkpoints, tmp_path, kind, name, tensor, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        load_model(edit_checkpoint(checkpoints[kind], tmp_path, {name: tensor}))


def shard(config, tensors, columns):
    """One rank's columns of the projection named `down`."""
    scheme = reader_for(config).scheme(Site("down", Kind.MLP, ("down",), False), Options())
    staging, layer = Staging("down", "", scheme, columns, {None: "down"}, strict=True), torch.nn.Module()
    staging.create(layer, [16], 1, torch.float32, loader=staging.receive)
    for stored in scheme.tensors:
        part = staging.receive(stored, tensors[f"down.{stored.name}"], 16, [None])
        if stored.role is not Role.CHECK:
            getattr(layer, stored.name).copy_(part)
    return staging.take(layer).weight.dequantize()


@pytest.mark.parametrize("group_size", [128, None])
@pytest.mark.parametrize("ranks", [2, 4])
def test_shards_that_cut_a_group_add_up_to_the_whole(group_size, ranks):
    config, width = quantization_config(group_size=group_size, symmetric=False), 384 // ranks
    tensors, whole = compress(
        "down", torch.randn(16, 384, generator=torch.Generator().manual_seed(0)), config
    )
    shards = [shard(config, tensors, Columns(rank * width, width, 384)) for rank in range(ranks)]
    torch.testing.assert_close(torch.cat(shards, 1), whole)


def test_a_cut_that_no_group_size_fits_is_refused():
    with pytest.raises(ValueError, match="shards of 48 columns cut the checkpoint's groups of 128"):
        shard(quantization_config(), {}, Columns(48, 48, 384))
