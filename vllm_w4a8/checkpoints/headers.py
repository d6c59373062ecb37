"""The names, types and shapes of a checkpoint's tensors, without their data."""

import json
import math
import os
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import torch
from safetensors import SafetensorError, safe_open

from ..errors import NAME, brief

_CONSOLIDATED = "consolidated"  # how the files of Mistral's layout begin
_MOST_JSON_BYTES = 10**8  # what safetensors allows a header
_LONGEST_NAME, _MOST_DIMENSIONS, _MOST_ELEMENTS = 512, 16, 2**48
_DTYPES = {
    **{"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16},
    **{"I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8, "BOOL": torch.bool},
    **{"F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2, "U32": torch.uint32},
    "F8_E8M0": torch.float8_e8m0fnu,
}


class Header(NamedTuple):
    dtype: torch.dtype  # uint8 also stands for the narrow types that no reader of ours takes
    shape: tuple[int, ...]


Headers = Mapping[str, Header]


def read_headers(folder: str, consolidated: bool = False) -> dict[str, Header]:
    """Of transformers' layout, or of Mistral's. Empty if the folder has no such safetensors."""
    if not Path(folder).is_dir():
        raise FileNotFoundError(f"{folder} is not a folder")
    return headers_of_files(shards_in(Path(folder), consolidated))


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


def index_name(consolidated: bool) -> str:
    return f"{_CONSOLIDATED if consolidated else 'model'}.safetensors.index.json"


def shards_in(folder: Path, consolidated: bool) -> list[Path]:
    """Empty if the weights are not here at all, as for `--load-format dummy`."""
    path = folder / index_name(consolidated)
    index, present = read_json(path) if path.exists() else None, {file.name for file in folder.iterdir()}
    for name in _indexed(index, str(path)) if index is not None else ():
        # The file itself may be a link, as in the hub's cache. The way to it may not lead out through one.
        if not Path(os.path.realpath((folder / name).parent)).is_relative_to(os.path.realpath(folder)):
            _outside(str(path), name)
        if os.path.exists(folder / name):
            present.add(name)
    shards = [folder / name for name in shards_among(present, index, consolidated, str(path))]
    for shard in shards:
        _check_regular(shard)
    return shards


def shards_among(
    present: Collection[str], index: dict[str, Any] | None, consolidated: bool, where: str
) -> list[str]:
    """The files of one layout, by its index if it has one. The other layout's may lie beside them."""
    top = (name for name in present if "/" not in name and name.endswith(".safetensors"))
    own = sorted(name for name in top if name.startswith(_CONSOLIDATED) == consolidated and name[0] != ".")
    if index is None:
        return own
    names = _indexed(index, where)
    return names if own or any(name in present for name in names) else []


def _indexed(index: dict[str, Any], where: str) -> list[str]:
    files = index.get("weight_map")
    if not isinstance(files, dict) or not all(isinstance(name, str) for name in files.values()):
        raise ValueError(f"{NAME}: {where} has no weight_map of file names. Download it again.")
    names = sorted(set(files.values()))
    for name in names:
        plain = name.isprintable() and len(name) <= _LONGEST_NAME
        if not plain or Path(name).is_absolute() or ".." in Path(name).parts:
            _outside(where, name)
    return names


def _outside(index: str, name: str) -> NoReturn:
    raise ValueError(f"{NAME}: {index} names {brief(name)}, which is outside its folder")


def headers_of_files(shards: Iterable[str | Path]) -> dict[str, Header]:
    """A tensor may be in two shards: NVIDIA's script for w4afp8 writes its input scales twice."""
    headers: dict[str, Header] = {}
    for shard in sorted(map(Path, shards)):
        _check_regular(shard)
        shard.open("rb").close()  # safetensors reports a file that may not be read as missing
        try:
            with safe_open(shard, "numpy") as file:
                slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118  # not a dict
                headers |= {n: checked_header(n, s.get_dtype(), s.get_shape()) for n, s in slices.items()}
        except SafetensorError as error:
            damaged_file(shard, error)
    return headers


def _check_regular(shard: Path) -> None:
    if not os.path.isfile(shard):
        damaged_file(shard, "there is no such file")


def damaged_file(file: object, reason: object) -> NoReturn:
    raise ValueError(
        f"{NAME}: {file} is missing, truncated or damaged ({reason}). Download it again."
    ) from None


def checked_header(name: str, dtype: str, shape: list[int]) -> Header:
    """A tensor without elements takes no room in its file, whatever its other sizes are."""
    if len(name) > _LONGEST_NAME or not name.isprintable():
        raise ValueError(f"{NAME}: {name[:_LONGEST_NAME]!r} is not a tensor's name. Download it again.")
    sizes = len(shape) <= _MOST_DIMENSIONS and all(type(size) is int and size >= 0 for size in shape)
    if not sizes or math.prod(filter(None, shape)) > _MOST_ELEMENTS:
        raise ValueError(f"{NAME}: {name} cannot have the shape {shape[:8]}. Download it again.")
    return Header(_DTYPES.get(dtype, torch.uint8), tuple(shape))
