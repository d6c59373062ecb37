"""What a user can set: `--additional-config '{"w4a8_moe": {...}}'`."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

import torch

NAME = "w4a8_moe"
ACTIVATION_DTYPES = {"int8": torch.int8, "fp8": torch.float8_e4m3fn}

_CHOICES: dict[str, tuple[object, ...]] = {
    "activations": tuple(ACTIVATION_DTYPES),
    "hoist": (True, False),
    "group_size": (32, 64, 128),
    "attention_bits": (4, 8, 16),
    "kernels": ("auto", "triton", "reference"),
    "exact_scales": (True, False),
}


@dataclass(frozen=True)
class Options:
    """The options of docs/options.md. None leaves the choice to the checkpoint and the engine."""

    activations: str | None = None
    hoist: bool | None = None
    group_size: int | None = None
    attention_bits: int | None = None
    kernels: str = "auto"
    exact_scales: bool = False

    def __post_init__(self) -> None:
        for key, value in asdict(self).items():
            if value is None and getattr(Options, key) is None:
                continue
            # Comparing types too keeps 1 from passing for true.
            if not any(type(value) is type(choice) and value == choice for choice in _CHOICES[key]):
                valid = ", ".join(map(json.dumps, _CHOICES[key]))
                raise ValueError(f"{NAME}: option {key!r} cannot be {value!r}; the valid values are {valid}")

    @classmethod
    def parse(cls, additional_config: Any) -> "Options":
        """Read our section of vLLM's `additional_config`."""
        if not isinstance(additional_config, Mapping):
            raise ValueError(f"{NAME}: additional_config must be a dict, not {additional_config!r}")
        given = additional_config.get(NAME, {})
        if not isinstance(given, Mapping):
            raise ValueError(f"{NAME}: the options must be a JSON object, not {given!r}")
        for key in given:
            if key not in _CHOICES:
                raise ValueError(f"{NAME}: unknown option {key!r}; the valid ones are {', '.join(_CHOICES)}")
        return cls(**given)
