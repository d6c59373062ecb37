"""A MoE model with its routed experts as llama.cpp rounds them, written as floats.

    python -m eval.quantizer.iq4_xs MODEL CALIBRATION OUT --library libggml-base.so [--samples N --length N]

The importance matrix is each expert's mean squared input in the float model, on the windows that our
quantizer takes from the same data. It needs the `gguf` package, and rows of whole blocks of 256.
"""

import argparse
import ctypes
import shutil
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor
from tqdm import trange

from vllm_w4a8.quantize import Settings
from vllm_w4a8.quantize.model import Model
from vllm_w4a8.quantize.plan import plan
from vllm_w4a8.quantize.sequences import Calibration
from vllm_w4a8.quantize.source import Source
from vllm_w4a8.quantize.structure import activate


def rounded(library: Any, kind: Any, weight: Tensor, inputs: Tensor) -> Tensor:
    """`weight` [N, K] as ggml rounds it for `inputs` [T, K]."""
    importance = inputs.square().mean(0) if len(inputs) else torch.ones(weight.shape[1])
    (rows, columns), (block, size) = weight.shape, gguf.GGML_QUANT_SIZES[kind]
    packed = torch.empty(rows, columns // block * size, dtype=torch.uint8)
    source, target, costs = (ctypes.c_void_p(tensor.data_ptr()) for tensor in (weight, packed, importance))
    library.ggml_quantize_chunk(int(kind), source, target, *map(ctypes.c_int64, (0, rows, columns)), costs)
    return torch.from_numpy(np.array(gguf.dequantize(packed.numpy(), kind)))


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("calibration")
    parser.add_argument("out", type=Path, help="the folder to create")
    parser.add_argument("--library", required=True, help="llama.cpp's libggml-base.so")
    parser.add_argument("--type", default="IQ4_XS", choices=("IQ4_XS", "Q4_K"))
    parser.add_argument("--samples", type=int, default=Settings.samples)
    parser.add_argument("--length", type=int, default=Settings.length)
    arguments = parser.parse_args()
    library, kind = ctypes.CDLL(arguments.library), gguf.GGMLQuantizationType[arguments.type]
    source = Source(arguments.model)
    model, settings = (
        Model(source, torch.device("cpu")),
        Settings(samples=arguments.samples, length=arguments.length),
    )
    sequences = Calibration(model, settings, is_moe=True).read(arguments.calibration)
    skipped = shutil.ignore_patterns("*.safetensors", "*.index.json")
    shutil.copytree(source.folder, arguments.out, ignore=skipped)
    hidden, tensors = model.embed(sequences.windows, sequences.firsts), dict(source.read(source.files))
    steps = plan(model.skeletons, everything=False)
    calls: list[tuple[Tensor, ...]] = []
    for index in trange(len(steps), unit="layer"):
        layer, names = model.load(index, hidden), [step.names[0] for step in steps[index] if step.routed]
        for name in names:
            layer.module.get_submodule(name).register_forward_pre_hook(lambda _, call: calls.append(call))
        layer.advance()
        for name in names:
            experts: Any = layer.module.get_submodule(name)
            x, ids, _ = (torch.cat(parts) for parts in zip(*calls, strict=True))
            calls.clear()
            for expert, (gate_up, down) in enumerate(
                zip(experts.gate_up_proj, experts.down_proj, strict=True)
            ):
                own = x[(ids == expert).any(1)]
                down.copy_(rounded(library, kind, down, activate(experts, own @ gate_up.T)))
                gate_up.copy_(rounded(library, kind, gate_up, own))
            for leaf, stack in experts.named_parameters():
                keys = model.keys(index, f"{name}.{leaf}")
                for key, part in zip(keys, stack.flatten().chunk(len(keys)), strict=True):
                    tensors[key] = part.view_as(tensors[key]).to(tensors[key].dtype, copy=True)
    save_file(tensors, arguments.out / "model.safetensors", {"format": "pt"})


if __name__ == "__main__":
    main()
