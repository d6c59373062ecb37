"""The names, types and shapes of a checkpoint's tensors, from a folder or the hub, without their data."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub
import torch
from safetensors import SafetensorError, safe_open

from ..options import NAME

_INDEX = "model.safetensors.index.json"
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
        if shards and all(shard.exists() for shard in shards):
            return _from_files(shards)
    if not fetch or huggingface_hub.constants.HF_HUB_OFFLINE:
        return {}
    try:
        files = huggingface_hub.get_safetensors_metadata(model, revision=revision).files_metadata
    except huggingface_hub.errors.NotASafetensorsRepoError:
        return {}
    return {name: _header(t.dtype, t.shape) for file in files.values() for name, t in file.tensors.items()}


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{NAME}: {path} is not valid JSON ({error}). Download it again.") from None
    if not isinstance(content, dict):
        raise ValueError(f"{NAME}: {path} does not hold a JSON object. Download it again.")
    return content


def _shards(folder: Path) -> list[Path]:
    present = sorted(folder.glob("*.safetensors"))
    if not present or not (folder / _INDEX).exists():
        return present
    files = read_json(folder / _INDEX).get("weight_map")
    if not isinstance(files, dict):
        raise ValueError(f"{NAME}: {folder / _INDEX} has no weight_map. Download it again.")
    names = sorted(set(map(str, files.values())))
    for name in names:
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise ValueError(f"{NAME}: {folder / _INDEX} names {name}, which is outside its folder")
    return [folder / name for name in names]


def _from_files(shards: list[Path]) -> dict[str, Header]:
    headers: dict[str, Header] = {}
    for shard in shards:
        try:
            with safe_open(shard, "numpy") as file:
                slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118  # not a dict
                headers |= {name: _header(s.get_dtype(), s.get_shape()) for name, s in slices.items()}
        except (SafetensorError, OSError) as error:
            raise ValueError(
                f"{NAME}: {shard} is missing, truncated or damaged ({error}). Download it again."
            ) from None
    return headers


def _header(dtype: str, shape: list[int]) -> Header:
    return Header(_DTYPES.get(dtype, torch.uint8), tuple(shape))
