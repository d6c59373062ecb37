"""The names, types and shapes of a checkpoint's tensors, from a folder or the hub, without their data."""

import json
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub
import torch
from safetensors import SafetensorError, safe_open

from ..options import NAME

_INDEX = "model.safetensors.index.json"
_MOST_JSON_BYTES = 10**8  # what safetensors allows a header
_LONGEST_NAME, _MOST_DIMENSIONS, _MOST_ELEMENTS = 512, 16, 2**48
_DTYPES = {
    **{"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16},
    **{"I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8, "BOOL": torch.bool},
    **{"F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2, "U32": torch.uint32},
}


class Header(NamedTuple):
    dtype: torch.dtype  # uint8 also stands for the narrow types that no reader of ours takes
    shape: tuple[int, ...]


Headers = Mapping[str, Header]


def read_headers(model: str, revision: str | None = None, fetch: bool = True) -> dict[str, Header]:
    """Empty if there are no safetensors, or if they are only on the hub and `fetch` is off."""
    if Path(model).is_dir():
        return _from_files(_shards(Path(model)))
    cached = huggingface_hub.try_to_load_from_cache(model, "config.json", revision=revision)
    if isinstance(cached, str):
        shards = _shards(Path(cached).parent)
        if shards and all(map(os.path.exists, shards)):
            return _from_files(shards)
    if not fetch or huggingface_hub.constants.HF_HUB_OFFLINE:
        return {}
    try:
        files = huggingface_hub.get_safetensors_metadata(model, revision=revision).files_metadata
    except huggingface_hub.errors.NotASafetensorsRepoError:
        return {}
    return {name: _header(name, t.dtype, t.shape) for f in files.values() for name, t in f.tensors.items()}


def read_json(path: Path) -> dict[str, Any]:
    if not path.is_file() or path.stat().st_size > _MOST_JSON_BYTES:  # a pipe or a device would never end
        raise ValueError(f"{NAME}: {path} is not a file of at most 100 MB. Download it again.")
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{NAME}: {path} is not valid JSON ({error}). Download it again.") from None
    if not isinstance(content, dict):
        raise ValueError(f"{NAME}: {path} does not hold a JSON object. Download it again.")
    return content


def _shards(folder: Path) -> list[Path]:
    """Empty if the weights are not here at all, as for `--load-format dummy`."""
    present, index = sorted(folder.glob("*.safetensors")), folder / _INDEX
    if not index.exists():
        return present
    files = read_json(index).get("weight_map")
    if not isinstance(files, dict) or not all(isinstance(name, str) for name in files.values()):
        raise ValueError(f"{NAME}: {index} has no weight_map of file names. Download it again.")
    names = sorted(set(files.values()))
    for name in names:
        if not _is_inside(folder, name):
            raise ValueError(f"{NAME}: {index} names {name[:_LONGEST_NAME]!r}, which is outside its folder")
    shards = sorted({folder / name for name in names})
    return shards if present or any(map(os.path.exists, shards)) else []


def _is_inside(folder: Path, name: str) -> bool:
    """The file itself may be a link, as in the hub's cache. The way to it may not lead out through one."""
    if not name.isprintable() or len(name) > _LONGEST_NAME or Path(name).is_absolute():
        return False
    parent = Path(os.path.realpath((folder / name).parent))
    return ".." not in Path(name).parts and parent.is_relative_to(os.path.realpath(folder))


def _from_files(shards: list[Path]) -> dict[str, Header]:
    """A tensor may be in two shards: NVIDIA's script for w4afp8 writes its input scales twice."""
    headers: dict[str, Header] = {}
    for shard in shards:
        try:
            if not shard.is_file():
                raise OSError("there is no such file")
            with safe_open(shard, "numpy") as file:
                slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118  # not a dict
                headers |= {name: _header(name, s.get_dtype(), s.get_shape()) for name, s in slices.items()}
        except (SafetensorError, OSError) as error:
            raise ValueError(
                f"{NAME}: {shard} is missing, truncated or damaged ({error}). Download it again."
            ) from None
    return headers


def _header(name: str, dtype: str, shape: list[int]) -> Header:
    """A tensor without elements takes no room in its file, whatever its other sizes are."""
    if len(name) > _LONGEST_NAME or not name.isprintable():
        raise ValueError(f"{NAME}: {name[:_LONGEST_NAME]!r} is not a tensor's name. Download it again.")
    sizes = len(shape) <= _MOST_DIMENSIONS and all(type(size) is int and size >= 0 for size in shape)
    if not sizes or math.prod(filter(None, shape)) > _MOST_ELEMENTS:
        raise ValueError(f"{NAME}: {name} cannot have the shape {shape[:8]}. Download it again.")
    return Header(_DTYPES.get(dtype, torch.uint8), tuple(shape))
