"""A model as MXFP4, NVFP4 or block FP8, rounded to nearest by compressed-tensors' own code.

python -m eval.rounded_copy MODEL SCHEME OUT

As in released checkpoints, FP4 is for the routed experts, and FP8 for attention too.
"""

import argparse
import json
import shutil
from collections.abc import Iterator
from pathlib import Path

import compressed_tensors
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationScheme, preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import save_file
from torch import Tensor

from vllm_w4a8.checkpoints.names import EXPERT, SYNONYMS, Kind, kind_of_name, split_name
from vllm_w4a8.quantize.source import Source

# compressed-tensors' preset and format, and the layers that get them.
SCHEMES = {
    "mxfp4": ("MXFP4A16", "mxfp4-pack-quantized", {Kind.EXPERTS}),
    "nvfp4": ("NVFP4A16", "nvfp4-pack-quantized", {Kind.EXPERTS}),
    "block-fp8": ("FP8_BLOCK", "float-quantized", {Kind.EXPERTS, Kind.ATTENTION}),
}


def _matrices(module: str, weight: Tensor) -> Iterator[tuple[str, Tensor]]:
    """A stack [E, N, K] of experts is cut apart."""
    if (stack := EXPERT.fullmatch(module)) is None or weight.ndim == 2:
        yield module, weight
        return
    names = (
        ("down_proj",)
        if stack["projection"] in ("down_proj", SYNONYMS["down_proj"])
        else ("gate_proj", "up_proj")
    )
    for expert, both in enumerate(weight):
        for name, matrix in zip(names, both.chunk(len(names)), strict=True):
            yield f"{stack['layer']}.{expert}.{name}", matrix


def _compressed(weight: Tensor, scheme: QuantizationScheme) -> dict[str, Tensor]:
    arguments, state = scheme.weights, {"weight": weight}
    if arguments.block_structure:
        rows, columns = arguments.block_structure
        groups = (
            weight.unflatten(0, (-1, rows)).unflatten(2, (-1, columns)).transpose(1, 2).flatten(2).float()
        )
    else:
        groups = weight.unflatten(1, (-1, arguments.group_size))
    if arguments.group_size == 16:
        state["weight_global_scale"] = generate_gparam(*torch.aminmax(weight.float()))
        groups = groups.float()
    state["weight_scale"], _ = calculate_qparams(
        *torch.aminmax(groups, dim=-1), arguments, state.get("weight_global_scale")
    )
    return BaseCompressor.get_value_from_registry(scheme.format).compress(state, scheme)


def write(model: str, scheme: str, out: Path) -> None:
    (preset, form, kinds), source, tensors = SCHEMES[scheme], Source(model), {}
    group = preset_name_to_scheme(preset, ["Linear"]).model_copy(update={"format": form})
    for key, tensor in source.read(source.files):
        module, leaf = split_name(key)
        if leaf != "weight" or kind_of_name(module) not in kinds:
            tensors[key] = tensor
            continue
        for name, matrix in _matrices(module, tensor):
            tensors |= {
                f"{name}.{leaf}": part.contiguous() for leaf, part in _compressed(matrix, group).items()
            }
    shutil.copytree(source.folder, out, ignore=shutil.ignore_patterns("*.safetensors*", "config.json"))
    save_file(tensors, out / "model.safetensors", {"format": "pt"})
    config = dict(quant_method="compressed-tensors", format=form, version=compressed_tensors.__version__)
    config["config_groups"] = {"group_0": group.model_dump(mode="json")}
    (out / "config.json").write_text(json.dumps(source.config | {"quantization_config": config}))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("scheme", choices=SCHEMES)
    parser.add_argument("out", type=Path)
    write(**vars(parser.parse_args()))
