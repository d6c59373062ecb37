"""vLLM's own `--quantization-config`, of which the plugin takes the `ignore` list."""

from collections.abc import Sequence
from dataclasses import fields
from typing import Any

from vllm.config import ModelConfig
from vllm.model_executor.layers.quantization.compressed_tensors.utils import should_ignore_layer

from ..checkpoints.checkpoint import Checkpoint
from ..checkpoints.dequantize import can_dequantize
from ..errors import NAME, warn_once
from .layers import LayerInfo


def ignore_list(model: ModelConfig) -> tuple[str, ...]:
    given: Any = model.quantization_config
    for field in fields(given) if given else ():
        if field.name != "ignore" and getattr(given, field.name):
            raise ValueError(
                f"{NAME} does not support {field.name!r} in --quantization-config, only 'ignore'. "
                "Its own options go in --additional-config."
            )
    return tuple(given.ignore) if given else ()


def is_ignored(info: LayerInfo, checkpoint: Checkpoint, patterns: Sequence[str]) -> bool:
    """By the layer's name in vLLM, or by the names of all its modules in the checkpoint."""
    if not patterns:
        return False
    whole = any(_matches(name, patterns) for name in (info.name, info.family) if name)
    matched = {whole or _matches(module, patterns): module for module in info.modules}
    if len(matched) > 1:
        raise ValueError(
            f"{NAME}: --quantization-config ignores {matched[True]} but not {matched[False]}, "
            "and vLLM runs them as one layer"
        )
    for module in info.modules if True in matched else ():
        if (scheme := checkpoint.scheme_of(module)) and not (
            module in checkpoint.modules and can_dequantize(scheme)
        ):
            raise ValueError(f"{NAME}: --quantization-config ignores {module}, which cannot be made floats")
    return True in matched


def check_patterns_match(patterns: Sequence[str], names: Sequence[str]) -> None:
    """One that matches nothing is no fault, since lists are copied between models."""
    for pattern in patterns if names else ():
        if not any(_matches(name, [pattern]) for name in names):
            warn_once(f"{NAME}: {pattern!r} in --quantization-config matches no layer")


def _matches(name: str, patterns: Sequence[str]) -> bool:
    return should_ignore_layer(name, ignore=patterns, use_fnmatch=True)
