"""Copies of a compressed-tensors checkpoint with less quantized: no weights, or no static input scales.

python -m eval.decompress CHECKPOINT OUT
"""

import argparse
import json
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationConfig
from compressed_tensors.utils.match import match_name
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor


def read_config(checkpoint: Path) -> dict[str, Any]:
    return json.loads((checkpoint / "config.json").read_text())


def float_tensors(checkpoint: Path) -> Iterator[dict[str, Tensor]]:
    """Each shard's tensors, with packed weights expanded and input scales left out."""
    config = read_config(checkpoint)["quantization_config"]
    groups = QuantizationConfig.model_validate(config).config_groups.values()
    shards = [safe_open(path, "pt") for path in sorted(checkpoint.glob("*.safetensors"))]
    homes = {key: shard for shard in shards for key in shard.keys()}  # noqa: SIM118
    for shard in shards:
        tensors = {}
        for key in shard.keys():  # noqa: SIM118
            module, _, leaf = key.rpartition(".")
            if f"{module}.weight_packed" not in homes or leaf == "bias":
                tensors[key] = shard.get_tensor(key)
            elif leaf == "weight_packed":
                named = (g for g in groups if any(match_name(module, target) for target in g.targets))
                scheme = next(named, None) or next(g for g in groups if "Linear" in g.targets)
                compressor = BaseCompressor.get_value_from_registry(scheme.format or config["format"])
                keys = {name: f"{module}.{name}" for name in compressor.compression_param_names(scheme)}
                state = {name: homes[k].get_tensor(k) for name, k in keys.items() if k in homes}
                size = scheme.weights.group_size or 1
                if "weight_shape" in state and state["weight_shape"][1] % size:
                    raise SystemExit(f"compressed-tensors cannot expand {module}: its last group is partial")
                tensors[f"{module}.weight"] = compressor.decompress(state, scheme)["weight"].contiguous()
        yield tensors


def decompress(checkpoint: Path, folder: Path) -> Path:
    """Write the unquantized checkpoint that has `checkpoint`'s weights, as that library expands them."""
    config = read_config(checkpoint)
    del config["quantization_config"]
    return _write(checkpoint, folder, config, float_tensors(checkpoint))


def without_static_scales(checkpoint: Path, folder: Path) -> Path:
    """Write the same 4-bit weights, to be served with a scale for each token."""
    config = read_config(checkpoint)
    for group in config["quantization_config"]["config_groups"].values():
        group["input_activations"] = None
    shards = (load_file(path) for path in sorted(checkpoint.glob("*.safetensors")))
    kept = ({key: t for key, t in shard.items() if not key.endswith(".input_scale")} for shard in shards)
    return _write(checkpoint, folder, config, kept)


def _write(checkpoint: Path, folder: Path, config: dict, shards: Iterable[dict[str, Tensor]]) -> Path:
    skipped = shutil.ignore_patterns("*.safetensors", "*.index.json", "config.json")
    shutil.copytree(checkpoint, folder, ignore=skipped, dirs_exist_ok=True)
    weight_map = {}
    for index, tensors in enumerate(shards):
        save_file(tensors, folder / f"model-{index}.safetensors", {"format": "pt"})
        weight_map |= dict.fromkeys(tensors, f"model-{index}.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "model.safetensors.index.json").write_text(
        json.dumps({"metadata": {}, "weight_map": weight_map})
    )
    return folder


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Write a checkpoint's weights as floats.")
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("out", type=Path, help="the folder to create")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True)
    decompress(arguments.checkpoint, arguments.out)
