"""One reader for each checkpoint format. Nothing here imports vLLM."""

from collections.abc import Callable
from typing import Any

from ..options import NAME
from .auto_round import AutoRound
from .awq import Awq
from .common import brief, refuse
from .compressed_tensors import CompressedTensors
from .fp8 import Fp8
from .gptq import Gptq
from .headers import Headers
from .modelopt import ModelOpt, flattened
from .scheme import Format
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
}
_MOST_FIELDS = 256  # each of a config's rules and groups gets a copy
# These may turn the activations before a layer, with no tensor in the checkpoint to show it.
_ROTATIONS = ("rotation", "rotation_config", "spinquant_config", "hadamard_config")


def format_name(config: dict[str, Any]) -> str:
    fields = flattened(config)
    if algorithm := fields.get("quant_algo"):
        # NVIDIA's script for w4afp8 leaves only this word; ModelOpt's own mixtures list their layers.
        return (
            "w4afp8" if algorithm == "MIXED_PRECISION" and not fields.get("quantized_layers") else "modelopt"
        )
    return str(config.get("quant_method")).lower().replace("_", "-")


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
    for key in filter(config.get, _ROTATIONS):
        refuse(key, "Quantize the model without rotations.")
    return _FORMATS[name](config, headers or {})
