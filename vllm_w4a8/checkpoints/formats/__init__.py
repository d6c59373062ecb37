"""One reader for each checkpoint format."""

from collections.abc import Callable
from typing import Any

from ...errors import NAME, brief, refuse
from ..headers import Headers
from ..scheme import Format
from . import rotations
from .auto_round import AutoRound
from .awq import Awq
from .compressed_tensors import CompressedTensors
from .fp8 import DeepseekV4, Fp8
from .gptq import Gptq
from .modelopt import ModelOpt, flattened
from .mxfp4 import Mxfp4
from .quark import Quark
from .w4afp8 import W4AFp8

# Keyed by `quant_method` in the checkpoint's `quantization_config`.
_FORMATS: dict[str, Callable[[dict[str, Any], Headers], Format]] = {
    "compressed-tensors": CompressedTensors,
    "gptq": Gptq,
    "awq": Awq,
    "auto-round": AutoRound,
    "w4afp8": W4AFp8,
    "modelopt": ModelOpt,
    "fp8": Fp8,
    "mxfp4": Mxfp4,
    "quark": Quark,
}
_VLLMS_NAMES = {"gpt-oss-mxfp4": "mxfp4", "deepseek-v4-fp8": "fp8"}  # it renames these models' methods
_MOST_FIELDS = 256  # each of a config's rules and groups gets a copy
_IN_ANY_FORMAT = {"quant_method", "transformers_version", *rotations.FIELDS}  # no reader sees these


def format_name(config: dict[str, Any]) -> str:
    fields = flattened(config)
    if algorithm := fields.get("quant_algo"):
        # NVIDIA's script for w4afp8 leaves only this word; ModelOpt's own mixtures list their layers.
        return (
            "w4afp8" if algorithm == "MIXED_PRECISION" and not fields.get("quantized_layers") else "modelopt"
        )
    name = str(config.get("quant_method")).lower().replace("_", "-")
    if name == "mxfp4" and "config_groups" in config:  # and Kimi K3's
        return "compressed-tensors"
    return _VLLMS_NAMES.get(name, name)


def format_of(config: dict[str, Any], headers: Headers | None = None) -> Format:
    """The reader of a checkpoint with this `quantization_config` and these tensors."""
    if (name := format_name(config)) not in _FORMATS:
        raise ValueError(
            f"{NAME} cannot read a checkpoint with quant_method {brief(config.get('quant_method'))}. "
            f"It reads unquantized and {', '.join(_FORMATS)} checkpoints. "
            "Without --quantization, vLLM uses its own method."
        )
    if len(flattened(config)) > _MOST_FIELDS:
        refuse(f"more than {_MOST_FIELDS} fields in its quantization_config", "Correct the config.")
    rotations.check_rotations(config)
    reader = DeepseekV4 if config.get("quant_method") == DeepseekV4.method else _FORMATS[name]
    return reader({key: config[key] for key in config if key not in _IN_ANY_FORMAT}, headers or {})
