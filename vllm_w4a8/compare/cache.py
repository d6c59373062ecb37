"""Measurements on disk, each under a digest of all that it depends on."""

import hashlib
import json
from pathlib import Path
from typing import Any

import numpy as np


def file_for(folder: Path, *facts: Any) -> Path:
    return folder / f"{hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()}.json"


def state_of(model: str | Path) -> list[Any]:
    """A folder counts by its files' sizes and times."""
    files = (path for path in sorted(Path(model).glob("*")) if path.is_file())
    return [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in files]


def save(path: Path, value: Any) -> None:
    """Whole or not at all. A path that ends in `.npy` takes an array."""
    scratch = path.with_stem(f"{path.stem}-partial")
    if path.suffix == ".npy":
        np.save(scratch, value)
    else:
        scratch.write_text(json.dumps(value))
    scratch.replace(path)


def load(path: Path) -> Any:
    return json.loads(path.read_text())
