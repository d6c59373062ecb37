"""Measure the fastest tiles for a model's layers on this GPU, and save them where the server looks."""

import argparse
from typing import TYPE_CHECKING

from ..offline.engine import engine_arguments, keep_in_process, shut_down_after

if TYPE_CHECKING:
    from torch import nn

    from ..kernels.weights import LayerFormats

TAKES_ENGINE_ARGUMENTS = True


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a folder, or a name on the Hugging Face hub")
    parser.epilog = (
        "After MODEL, add the arguments that you serve with and that shape the layers, such as -tp 2."
    )


def tunable_layers(model: "nn.Module") -> "dict[LayerFormats, int]":
    """Each distinct 4-bit layer, with the number of its experts that a token visits."""
    from ..layers.base import methods_of
    from ..layers.moe import W4A8MoEMethod

    layers = {}
    for method in methods_of(model):
        if formats := tuple(method.formats.values()):
            top_k = method.moe.experts_per_token if isinstance(method, W4A8MoEMethod) else 1
            layers[formats] = min(top_k, formats[0].experts)
    return layers


def _load_layers(arguments: argparse.Namespace) -> "dict[LayerFormats, int]":
    """Ask the real engine, so that the shapes are the ones that a server will look up."""
    keep_in_process()
    from vllm import LLMEngine

    lean = f"""--enforce-eager --skip-tokenizer-init --max-model-len 128 --max-num-seqs 1
        --kv-cache-memory-bytes {2**30} --gpu-memory-utilization 0.1"""
    engine = LLMEngine.from_engine_args(
        engine_arguments(arguments.model, [*arguments.engine_arguments, *lean.split()])
    )
    with shut_down_after(engine):
        return {layer: top_k for rank in engine.apply_model(tunable_layers) for layer, top_k in rank.items()}


def run(arguments: argparse.Namespace) -> None:
    from tqdm import tqdm

    from ..kernels import backends
    from ..kernels.tuning import autotune, files

    path = files.user_file()
    files.read(path)  # a damaged file stops us now, not after the work
    print(f"Loading {arguments.model} to find its layers.", flush=True)
    layers = _load_layers(arguments)
    if not layers:
        raise ValueError("the model has no layer with 4-bit weights")
    if not all(backends.of(form).launches_kernels for layer in layers for form in layer):
        raise ValueError(
            f"its {len(layers)} kinds of 4-bit layer run on the reference ops; tuning needs GPU kernels"
        )
    for number, (layer, top_k) in enumerate(layers.items(), 1):
        key = files.key(layer, autotune.device())
        steps = tqdm(
            autotune.tune(layer, top_k), f"{number}/{len(layers)} {key}", len(autotune.TOKENS), unit="size"
        )
        files.add(path, key, list(steps))
    print(f"Saved {len(layers)} layers to {path}. A server reads it when it starts.")
