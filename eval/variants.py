"""The ways of serving a model that the accuracy scripts compare, and an engine for each."""

import gc
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from vllm_w4a8.compare.cache import state_of
from vllm_w4a8.offline.engine import device_name

from .decompress import decompress, read_config, without_static_scales

if TYPE_CHECKING:
    from vllm import LLM


@dataclass(frozen=True)
class Variant:
    """The plugin's options, or None for stock vLLM. `weights_only` keeps activations at 16 bits.

    Without a `checkpoint`, the plugin rounds the model's weights as it loads them.
    """

    options: dict[str, Any] | None = field(default_factory=dict)
    weights_only: bool = False
    checkpoint: Path | None = None


ON_LOAD = {
    "default": Variant(),
    "int8": Variant({"activations": "int8"}),
    "weights-only": Variant(weights_only=True),
    "fp8": Variant({"activations": "fp8"}),
    "int8-attention4": Variant({"activations": "int8", "attention_bits": 4}),
    "fp8-attention4": Variant({"activations": "fp8", "attention_bits": 4}),
    "head8": Variant({"head_bits": 8}),
    "unquantized": Variant(None),
}
_OF_CHECKPOINT = {
    "weights-only": Variant(weights_only=True),
    "int8": Variant({"activations": "int8"}),
    "fp8": Variant({"activations": "fp8"}),
    "static": Variant(),
}
_ON_REQUEST = {
    "attention8": Variant({"attention_bits": 8}),
    "attention8-head8": Variant({"attention_bits": 8, "head_bits": 8}),
}
_MODES = _OF_CHECKPOINT | _ON_REQUEST
HELP = f"{', '.join(ON_LOAD)}; or a quantized checkpoint's FOLDER, or FOLDER:{'|'.join(_MODES)}"


def parse_variants(names: list[str]) -> dict[str, Variant]:
    """Variants by label. A folder alone stands for every type of activations that it can have."""
    variants: dict[str, Variant] = {}
    for name in names:
        if name in ON_LOAD:
            variants[name] = ON_LOAD[name]
            continue
        path, _, mode = (name, "", "") if Path(name).is_dir() else name.rpartition(":")
        if not path or not Path(path, "config.json").is_file():
            raise SystemExit(f"{name} is not a variant. Give {HELP}")
        folder = Path(path).resolve()
        modes = _modes(folder)
        if mode and mode not in (*modes, *_ON_REQUEST):
            raise SystemExit(f"{path} can be served as {', '.join(modes)}, not as {mode}")
        for chosen in [mode] if mode else modes:
            variant = replace(_MODES[chosen], checkpoint=folder)
            if variants.setdefault(f"{folder.name}:{chosen}", variant) != variant:
                raise SystemExit(f"two checkpoints are called {folder.name}; rename one")
    return variants


def _modes(checkpoint: Path) -> list[str]:
    config = read_config(checkpoint).get("quantization_config") or {}
    if config.get("quant_method") != "compressed-tensors":
        raise SystemExit(f"{checkpoint} is not a compressed-tensors checkpoint")
    groups = config["config_groups"].values()
    if any(group["weights"]["num_bits"] != 4 for group in groups):
        return ["int8", "fp8"]  # for the experts, which are rounded on load
    static = any((inputs := group.get("input_activations")) and not inputs["dynamic"] for group in groups)
    return [mode for mode in _OF_CHECKPOINT if static or mode != "static"]


def identity(model: str, variant: Variant) -> list[Any]:
    """What a variant's results depend on."""
    files = [state_of(folder) for folder in (model, variant.checkpoint) if folder]
    return [model, variant.options, variant.weights_only, files]


def prepare_process() -> str:
    """Set vLLM up to run in this process, where `round_weights` can reach it, and name the device."""
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
    try:
        return device_name()
    except ValueError as error:
        raise SystemExit(str(error)) from error


@contextmanager
def engine(model: str, variant: Variant, start: Callable[..., "LLM"]) -> Iterator["LLM"]:
    """The engine that `start(path, **arguments)` makes for a variant, shut down afterwards."""
    from vllm.distributed import cleanup_dist_env_and_memory

    gc.collect()  # the model before this one
    settings: dict[str, Any] = {"max_logprobs": -1, "enforce_eager": True, "use_tqdm_on_load": False}
    if variant.options is not None and not variant.weights_only:
        settings |= {"quantization": "w4a8_moe", "additional_config": {"w4a8_moe": variant.options}}
    with tempfile.TemporaryDirectory() as scratch:
        path = checkpoint = variant.checkpoint
        if checkpoint:
            config = read_config(checkpoint)
            if (config.get("text_config") or config).get("dtype") == "float32":  # as when quantized on a CPU
                settings["dtype"] = _dtype_of(model)
            if variant.weights_only:
                path = decompress(checkpoint, Path(scratch))
            elif variant.options and "static" in _modes(checkpoint):
                path = without_static_scales(checkpoint, Path(scratch))
        llm = start(str(path or model), **settings)
        try:
            if variant.weights_only and not checkpoint:
                llm.apply_model(lambda network: round_weights(network, variant.options))
            yield llm
        finally:
            llm.llm_engine.engine_core.shutdown()
            cleanup_dist_env_and_memory()


def _dtype_of(model: str) -> Any:
    from transformers import AutoConfig

    return AutoConfig.from_pretrained(model).get_text_config().dtype or "auto"


@torch.no_grad()
def round_weights(model: nn.Module, options: dict[str, Any]) -> None:
    """Give an unquantized vLLM model the weights that the plugin would round it to."""
    from vllm.model_executor.layers.fused_moe import RoutedExperts
    from vllm.model_executor.layers.linear import LinearBase

    from vllm_w4a8.checkpoints.checkpoint import Checkpoint
    from vllm_w4a8.checkpoints.scheme import Scheme
    from vllm_w4a8.kernels.weights.rtn import quantize_8bit, quantize_int4
    from vllm_w4a8.options import Options
    from vllm_w4a8.planning.guess import Guesses
    from vllm_w4a8.planning.plan import Request, plan_layer

    layers = {n: layer for n, layer in model.named_modules() if isinstance(layer, LinearBase | RoutedExperts)}
    request = Request(Options(**options), any(isinstance(layer, RoutedExperts) for layer in layers.values()))
    floats = Checkpoint(None)
    for name, layer in layers.items():
        scheme = plan_layer(
            Guesses(floats, request.architecture).describe(layer, name), floats, request
        ).scheme
        if not isinstance(scheme, Scheme):
            continue
        size, element = scheme.weight.group.k, scheme.weight.element
        for weight in (
            (*layer.w13_weight, *layer.w2_weight) if isinstance(layer, RoutedExperts) else (layer.weight,)
        ):
            weight.copy_(
                (quantize_int4(weight, size) if size else quantize_8bit(weight, element)).dequantize()
            )
