"""compressed-tensors checkpoints, made from float ones with that library's own packing."""

import json
import re
import zlib
from pathlib import Path

import torch
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
from safetensors.torch import load_file, save_file

INT8_PER_TOKEN = dict(num_bits=8, type="int", symmetric=True, strategy="token", dynamic=True)
FP8_PER_TOKEN = INT8_PER_TOKEN | dict(type="float")
INT8_STATIC = INT8_PER_TOKEN | dict(strategy="tensor", dynamic=False)
FP8_STATIC = INT8_STATIC | dict(type="float")

_INPUT_RANGE = 6.0  # covers the inputs of a model whose layers keep unit variance


def quantization_config(*, group_size=128, symmetric=True, inputs=None, packed=True, targets=None, ignore=()):
    """One config group of INT4 weights; `group_size=None` is per channel."""
    strategy = "group" if group_size else "channel"
    weights = dict(num_bits=4, type="int", symmetric=symmetric, strategy=strategy, group_size=group_size)
    group = dict(targets=targets or ["Linear"], weights=weights, input_activations=inputs)
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized" if packed else "int-quantized",
        "config_groups": {"group_0": group},
        "ignore": ["lm_head", *ignore],
    }


def compress(name, weight, config):
    """The tensors that stand for one projection in the checkpoint, and the float weight that they mean."""
    group = config["config_groups"]["group_0"]
    (rows, columns), symmetric = weight.shape, group["weights"]["symmetric"]
    size = group["weights"]["group_size"] or columns
    grouped = torch.nn.functional.pad(weight.float(), (0, -columns % size)).view(rows, -1, size)
    if symmetric:
        scales = (grouped.abs().amax(-1) / 7.5).bfloat16()
        zeros = torch.zeros_like(scales)
    else:
        scales = ((grouped.amax(-1) - grouped.amin(-1)) / 15).bfloat16()
        zeros = (-8 - grouped.amin(-1) / scales).round().clamp(-8, 7)
    values = (grouped / scales[..., None] + zeros[..., None]).round().clamp(-8, 7)
    meant = ((values - zeros[..., None]) * scales[..., None]).flatten(1)[:, :columns]
    values, zeros = values.flatten(1)[:, :columns].to(torch.int8), zeros.to(torch.int8)

    tensors = {"weight_scale": scales}
    packed = config["format"] == "pack-quantized"
    if packed:
        tensors |= {"weight_packed": pack_to_int32(values, 4), "weight_shape": torch.tensor([rows, columns])}
    else:
        tensors["weight"] = values
    if not symmetric:
        tensors["weight_zero_point"] = pack_to_int32(zeros, 4, packed_dim=0) if packed else zeros
    inputs = group["input_activations"]
    if inputs and not inputs["dynamic"]:
        spread = 1 + zlib.crc32(name.encode()) % 8 / 16  # fused projections must not agree
        tensors["input_scale"] = torch.tensor(
            [_INPUT_RANGE * spread / (127 if inputs["type"] == "int" else 448)]
        )
    return {f"{name}.{key}": tensor.contiguous().cpu() for key, tensor in tensors.items()}, meant


def write_compressed(source, directory, config, *, skip=None, twin=None, device="cpu") -> Path:
    """Quantize the projections of the checkpoint in `source`, except those whose names match `skip`.

    If given, the directory `twin` gets a float32 checkpoint of the same weights.
    """
    stored, floats = {}, read_tensors(source)
    for key, tensor in floats.items():
        name = key.removesuffix(".weight")
        if re.search(r"(_proj|\.w\d)$", name) and not (skip and re.search(skip, name)):
            tensors, meant = compress(name, tensor.to(device), config)
            stored |= tensors
            if twin:
                floats[key] = meant.cpu()
        else:
            stored[key] = tensor
    model = config_of(source)
    if twin:
        write_checkpoint(twin, model, {key: tensor.float().contiguous() for key, tensor in floats.items()})
    return write_checkpoint(directory, model | {"quantization_config": config}, stored)


def config_of(directory):
    return json.loads(Path(directory, "config.json").read_text())


def read_tensors(directory):
    return load_file(Path(directory, "model.safetensors"))


def write_checkpoint(directory, model_config, tensors) -> Path:
    directory = Path(directory)
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "config.json").write_text(json.dumps(model_config))
    save_file(tensors, directory / "model.safetensors", metadata={"format": "pt"})
    return directory


def edit_checkpoint(source, directory, changes, added=None) -> Path:
    """A copy of a checkpoint with some tensors replaced, or with None, removed."""
    tensors = read_tensors(source)
    assert changes.keys() <= tensors.keys()
    tensors = {
        key: tensor for key, tensor in (tensors | changes | (added or {})).items() if tensor is not None
    }
    return write_checkpoint(directory, config_of(source), tensors)
