"""What a user can choose about a run of the quantizer."""

from dataclasses import dataclass
from typing import Any

CHATS = "calibration_chats.jsonl"  # in the output, if the model wrote its own
CHOICES: dict[str, tuple[Any, ...]] = {
    "weights": ("int4", "nvfp4"),
    "group_size": (32, 64, 128),
    "layers": ("bulk", "all"),
    "attention_bits": (8, 16),
    "static_inputs": ("fp8", "int8"),
}


@dataclass(frozen=True)
class Settings:
    """docs/quantizing.md describes each field."""

    weights: str = "int4"
    group_size: int | None = None
    layers: str = "bulk"
    static_inputs: str | None = None
    samples: int = 128
    length: int = 2048
    columns: tuple[str, ...] = ()
    split: str = "train"
    seed: int = 0
    attention_bits: int = 16
    symmetric: bool = False

    def __post_init__(self) -> None:
        for name, choices in CHOICES.items():
            if (value := getattr(self, name)) not in (*choices, getattr(Settings, name)):
                raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")
        for name, least in (("samples", 1), ("length", 2), ("seed", 0)):
            if not isinstance(value := getattr(self, name), int) or value < least:
                raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}")
        if isinstance(self.columns, str):
            raise ValueError(f"columns must be a tuple of names, such as ({self.columns!r},)")
        if self.attention_bits == 8 and self.layers == "all":
            raise ValueError("with all layers at 4 bits, none is left for attention_bits")
        if self.attention_bits == 8 and self.static_inputs == "int8":
            raise ValueError("static INT8 inputs rescale layers that attention_bits has rounded. Use fp8.")
        if self.weights == "nvfp4" and (self.group_size or self.static_inputs):
            raise ValueError(
                "NVFP4 has groups of 16 and 16-bit inputs: leave out group_size and static_inputs"
            )
