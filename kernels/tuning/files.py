"""Tuning files: the tiles that were measured to be fastest, by card, layer shape and batch size.

    {"version": 1, "layers": {KEY: [{"rows": 8, "tiles": [{"kind": "hopper", ...}, ...]}, ...]}}

The user's file overrides those that ship. A tile is written out in full, so it outlives the shipped list.
"""

import functools
import json
import os
import re
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from .. import backends
from ..runtime.device import capability, card, multiprocessors
from ..weights import LayerFormats
from .tiles import Tile

VERSION = 1
SHIPPED = Path(__file__).with_name("tuned.json")
SHIPPED_H200 = SHIPPED.with_name("tuned_h200.json")  # that card has an H100's keys, and faster memory
_H200_BYTES_PER_MICROSECOND = 4.4e6  # it has 4.8e6, and the fastest H100 3.9e6
_KINDS: dict[str, type[Tile]] = {name: backend.tile_type for name, backend in backends.ON_GPU.items()}
# The tiles' fields, by their names in a file.
_FIELDS = {
    "tokens": "m",
    "channels": "n",
    "warps": "warps",
    "stages": "stages",
    "warp_groups": "warp_groups",
    "slabs": "frags_n",
    "gather_warps": "gather_warps",
    "resident": "ctas_per_sm",
    "split": "split_k",
}
_MOST_BYTES = 2**26


@dataclass(frozen=True)
class Entry:
    m: int  # tokens of a dense layer, or (token, choice) slots of experts
    tiles: tuple[Tile, ...]


def user_file() -> Path:
    return Path(os.environ.get("W4A8_TUNING_FILE") or "~/.config/vllm-w4a8/tuned.json").expanduser()


def key(layer: LayerFormats, device: torch.device) -> str:
    """The one name under which the tuner writes a layer and the server looks for it."""
    gemms = " ".join(
        f"{form.backend}:{form.experts}x{form.n}x{form.k}/{form.group_size}"
        f"{'-fp4' * form.weight.element.floating}{'-exact' * form.exact}"
        for form in layer
    )
    activations = str(layer[0].activation.element).lower()
    return f"sm{capability(device)}x{multiprocessors(device)} {activations} {gemms}"


def _tile(fields: dict[str, Any]) -> Tile:
    sizes = {_FIELDS[name]: value for name, value in fields.items() if name != "kind"}
    in_range = all(type(value) is int and 0 < value <= 256 for value in sizes.values())
    if not in_range or not (tile := _KINDS[fields["kind"]](**sizes)).can_build():
        raise ValueError(f"{fields} is not a tile")
    return tile


def _entry(name: str, fields: dict[str, Any]) -> Entry:
    entry = Entry(int(fields["rows"]), tuple(map(_tile, fields["tiles"])))
    gemms = [_KINDS[kind] for kind in re.findall(rf" ({'|'.join(_KINDS)}):", name)]
    if gemms and gemms != list(map(type, entry.tiles)):
        raise ValueError(f"{name} needs a tile of the right kind for each GEMM")
    return entry


def read(path: Path) -> dict[str, list[Entry]]:
    if not path.exists():
        return {}
    try:
        if not path.is_file() or path.stat().st_size > _MOST_BYTES:
            raise ValueError("it is not a file of at most 64 MiB")
        content = json.loads(path.read_text())
        if content["version"] != VERSION:
            raise ValueError(f"it has version {content['version']}, and this release reads {VERSION}")
        return {name: [_entry(name, e) for e in entries] for name, entries in content["layers"].items()}
    except (OSError, ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise ValueError(
            f"cannot use the tuning file {path} ({repr(error)[:300]}); move it away or tune again"
        ) from error


def add(path: Path, name: str, entries: list[Entry]) -> None:
    """Put one layer into the file and keep its others. The file is replaced whole."""
    kinds = {kind: label for label, kind in _KINDS.items()}
    names = {field: label for label, field in _FIELDS.items()}

    def written(tile: Tile) -> dict[str, object]:
        return {"kind": kinds[type(tile)]} | {names[field]: size for field, size in asdict(tile).items()}

    def line(entry: Entry) -> str:
        return json.dumps({"rows": entry.m, "tiles": list(map(written, entry.tiles))})

    layers = sorted((read(path) | {name: entries}).items())
    body = ",\n".join(f"{json.dumps(k)}: [\n  " + ",\n  ".join(map(line, v)) + "]" for k, v in layers)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{path.name}.{os.getpid()}")
    partial.write_text(f'{{"version": {VERSION}, "layers": {{\n{body}\n}}}}\n')
    partial.replace(path)


_read_once = functools.cache(read)


def look_up(name: str, device: torch.device) -> tuple[list[Entry], Path | None]:
    """A layer's entries by rising M, and the file that they are from."""
    faster_memory = [SHIPPED_H200] if card(device).bytes_per_microsecond > _H200_BYTES_PER_MICROSECOND else []
    for path in (user_file(), *faster_memory, SHIPPED):
        if entries := _read_once(path).get(name):
            return sorted(entries, key=lambda entry: entry.m), path
    return [], None
