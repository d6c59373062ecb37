"""The baseline for NVFP4: compressed-tensors' own round-to-nearest, on the modules that a checkpoint has.

python -m eval.quantizer.nvfp4_nearest MODEL NVFP4_CHECKPOINT OUT
"""

import argparse
import shutil
from pathlib import Path

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams
from safetensors.torch import load_file, save_file

from vllm_w4a8.quantize.source import Source


def round_to_nearest(model: str | Path, checkpoint: Path, out: Path) -> None:
    """`model` must store its experts one by one. The min-max global scales are the checkpoint's."""
    source, scheme = Source(str(model)), preset_name_to_scheme("NVFP4A16", [])
    compressor = BaseCompressor.get_value_from_registry("nvfp4-pack-quantized")
    shutil.copytree(checkpoint, out)
    for shard in out.glob("*.safetensors"):
        tensors = {key: tensor.clone() for key, tensor in load_file(shard).items()}
        for key, weight in source.read(k.removesuffix("_packed") for k in tensors if k.endswith("_packed")):
            groups, divisor = weight.float().unflatten(1, (-1, 16)), tensors[f"{key}_global_scale"]
            scale, _ = calculate_qparams(*torch.aminmax(groups, dim=-1), scheme.weights, divisor)
            state = {"weight": weight.float(), "weight_scale": scale, "weight_global_scale": divisor}
            module = key.removesuffix("weight")
            tensors |= {module + name: t for name, t in compressor.compress(state, scheme).items()}
        save_file(tensors, shard, {"format": "pt"})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("out", type=Path)
    round_to_nearest(**vars(parser.parse_args()))
