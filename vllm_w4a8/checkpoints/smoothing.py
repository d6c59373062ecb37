"""The file in which the quantizer records how it smoothed a model, so that LoRA adapters can follow."""

import json
import math
from dataclasses import asdict, dataclass

from ..architectures import NORMS
from ..errors import damaged

FILE = "smoothing_factors.json"  # not safetensors, which loaders would take for weights

Factors = dict[str, list[float]]  # by a decoder layer's norm: what each channel of its output was divided by


@dataclass(frozen=True)
class Smoothing:
    source: str  # the last part of the source model's name
    layers: list[Factors]

    def dumps(self) -> str:
        return json.dumps(asdict(self), separators=(",", ":")) + "\n"

    @classmethod
    def loads(cls, content: bytes) -> "Smoothing":
        try:
            record = cls(**json.loads(content))
            found = [(norm, factors) for layer in record.layers for norm, factors in layer.items()]
            sound = all(norm in NORMS and all(map(math.isfinite, factors)) for norm, factors in found)
        except (ValueError, TypeError, AttributeError) as error:
            damaged(f"{FILE} cannot be read ({error})")
        if not (found and sound and isinstance(record.source, str)):
            damaged(f"{FILE} does not hold the factors of norms")
        return record


def short_name(model: str) -> str:
    """A folder's own name, or a repository's without its owner, also given its place in the hub's cache."""
    parts = model.replace("\\", "/").rstrip("/").split("/")
    return parts[-3].rpartition("--")[2] if parts[-2:-1] == ["snapshots"] and parts[2:] else parts[-1]
