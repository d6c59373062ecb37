"""What a user can set: `--additional-config '{"w4a8_moe": {...}}'`."""

import difflib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from .errors import NAME
from .kernels.quant_types import FP8, INT8

ACTIVATIONS = {"int8": INT8, "fp8": FP8}
COMPILE_KEY = f"{NAME}.compile_key"  # beside the options, for what start-up decides

_CHOICES: dict[str, tuple[object, ...]] = {
    "activations": tuple(ACTIVATIONS),
    "hoist": (True, False),
    "group_size": (32, 64, 128),
    "attention_bits": (4, 8, 16),
    "expert_bits": (4, 8),
    "head_bits": (8, 16),
    "kernels": ("auto", "ampere", "triton", "reference"),
    "exact_scales": (True, False),
}


@dataclass(frozen=True)
class Options:
    """The options of docs/options.md. None leaves the choice to the checkpoint and the engine."""

    activations: str | None = None
    hoist: bool | None = None
    group_size: int | None = None
    attention_bits: int | None = None
    expert_bits: int | None = None
    kernels: str = "auto"
    exact_scales: bool = False
    head_bits: int | None = None

    @classmethod
    def parse(cls, additional_config: Any) -> "Options":
        """Read our section of vLLM's `additional_config`."""
        if not isinstance(additional_config, Mapping):
            raise ValueError(f"{NAME}: additional_config must be a dict, not {additional_config!r}")
        for key in filter(is_misplaced, additional_config):
            raise ValueError(
                f"{NAME}: additional_config has {key!r}, which nothing reads. Options go under the plugin's "
                f'name: {{"{NAME}": {{"activations": "fp8"}}}}'
            )
        given = additional_config.get(NAME, {})
        if not isinstance(given, Mapping):
            raise ValueError(f"{NAME}: the options must be a JSON object, not {given!r}")
        for key in given:
            if key not in _CHOICES:
                raise ValueError(f"{NAME}: unknown option {key!r}; the valid ones are {', '.join(_CHOICES)}")
        return cls(**{key: _choice(key, value) for key, value in given.items()})


def is_misplaced(key: object) -> bool:
    """Whether a key of `additional_config` is one of our options, or a near miss of our name."""
    plain = str(key).lower().replace("-", "_")
    near = "w4a8" in plain or difflib.SequenceMatcher(None, plain, NAME).ratio() >= 0.75
    return key not in (NAME, COMPILE_KEY) and (near or plain in _CHOICES)


def _choice(key: str, value: object) -> Any:
    """Values are compared as text, in any case, since shells and YAML make strings. So 1 is not true."""
    if value is None and getattr(Options, key) is None:
        return None
    choices = {str(choice).lower(): choice for choice in _CHOICES[key]}
    if (text := str(value).lower()) not in choices:
        valid = ", ".join(map(json.dumps, _CHOICES[key]))
        raise ValueError(f"{NAME}: option {key!r} cannot be {value!r}; the valid values are {valid}")
    return choices[text]
