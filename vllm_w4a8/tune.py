"""Measure the fastest tiles for a model's layers on this GPU, and save them where the server looks."""

import argparse
import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import nn

    from .kernels.plans import Layer


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a folder, or a name on the Hugging Face hub")
    parser.add_argument(
        "engine_arguments",
        nargs=argparse.REMAINDER,
        help="those that you serve with and that shape the layers, such as --tensor-parallel-size 2",
    )


def tunable_layers(model: "nn.Module") -> "dict[Layer, int]":
    """Each distinct INT4 layer, with the number of its experts that a token visits."""
    from .method import methods_of
    from .moe import W4A8MoEMethod

    layers = {}
    for method in methods_of(model):
        if formats := tuple(method.formats.values()):
            top_k = method.moe.experts_per_token if isinstance(method, W4A8MoEMethod) else 1
            layers[formats] = min(top_k, formats[0].experts)
    return layers


def _load_layers(model: str, engine_arguments: list[str]) -> "dict[Layer, int]":
    """Ask the real engine, so that the shapes are the ones that a server will look up."""
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    from vllm import EngineArgs, LLMEngine
    from vllm.distributed import cleanup_dist_env_and_memory
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    from .options import NAME

    lean = f"""--quantization {NAME} --enforce-eager --skip-tokenizer-init --max-model-len 128
        --max-num-seqs 1 --kv-cache-memory-bytes {2**30} --gpu-memory-utilization 0.1"""
    parser = EngineArgs.add_cli_args(FlexibleArgumentParser(prog="vllm-w4a8 tune MODEL"))
    arguments = parser.parse_args([*engine_arguments, "--model", model, *lean.split()])
    engine = LLMEngine.from_engine_args(EngineArgs.from_cli_args(arguments))
    try:
        return {layer: top_k for rank in engine.apply_model(tunable_layers) for layer, top_k in rank.items()}
    finally:
        engine.engine_core.shutdown()
        cleanup_dist_env_and_memory()


def run(arguments: argparse.Namespace) -> None:
    from tqdm import tqdm

    from .kernels import tuner, tuning_files

    path = tuning_files.user_file()
    tuning_files.read(path)  # a damaged file stops us now, not after the work
    print(f"Loading {arguments.model} to find its layers.", flush=True)
    layers = _load_layers(arguments.model, arguments.engine_arguments)
    if not layers:
        raise ValueError("the model has no layer with INT4 weights")
    if any(form.reference for layer in layers for form in layer):
        raise ValueError(
            f"its {len(layers)} kinds of INT4 layer run on the reference ops; tuning needs GPU kernels"
        )
    for number, (layer, top_k) in enumerate(layers.items(), 1):
        key = tuning_files.key(layer, tuner.device())
        steps = tqdm(
            tuner.tune(layer, top_k), f"{number}/{len(layers)} {key}", len(tuner.TOKENS), unit="size"
        )
        tuning_files.add(path, key, list(steps))
    print(f"Saved {len(layers)} layers to {path}. A server reads it when it starts.")
