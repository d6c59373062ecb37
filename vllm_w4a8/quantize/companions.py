"""The source's files that come along unchanged: all but its weights, their copies, and tools' own folders."""

import math
import re
from collections.abc import Collection, Iterator, Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from ..checkpoints.headers import Header, read_json

_PICKLES = (".bin", ".pt", ".pth", ".ckpt")
# Paths that hold the same weights in another form, or a trainer's state. These are not even downloaded.
OTHER_COPIES = (
    *("*.gguf", "*.ggml", "*.onnx", "*.onnx[._]data", "*.h5", "*.msgpack", "*.tflite", "*.ot", "*.nemo"),
    *("pytorch_model*.bin*", "*consolidated*.safetensors*", "*consolidated*.pth"),
    *(f"original/*{suffix}" for suffix in (*_PICKLES, ".safetensors", ".index.json")),
    *("onnx/*", "openvino/*", "openvino_model*", "coreml/*", "metal/*"),
    *("optimizer*.pt", "*.distcp", "checkpoint-[0-9]*/*", "global_step*/*"),
)
_TOOLS_OWN = ("__pycache__", "wandb", "*.partial", "models--*", "datasets--*", ".*")  # folders
_SIZES = ("model_type", "hidden_size", "num_hidden_layers")


def companions(
    folder: Path, config: dict[str, Any], headers: Mapping[str, Header], skipped: Collection[Path]
) -> list[str]:
    """Their paths in `folder`. `skipped` are files and folders, with no links in their parents."""
    weight_bytes = sum(header.dtype.itemsize * math.prod(header.shape) for header in headers.values())

    def walk(here: Path, above: tuple[Path, ...]) -> Iterator[str]:
        for path in sorted(here.iterdir()):
            name = path.relative_to(folder).as_posix()
            if path.name == ".git" or here.resolve() / path.name in skipped or _matches(name, OTHER_COPIES):
                continue
            if path.is_dir():
                loops = any(parent.is_relative_to(path.resolve()) for parent in above)
                left = _matches(path.name, _TOOLS_OWN) or path.resolve() in skipped
                if not (loops or left or _holds_the_model(path, config)):
                    yield from walk(path, (*above, path.resolve()))
            elif not path.exists():
                raise FileNotFoundError(f"{path} is a link to nothing. Restore its file, or delete the link.")
            elif path.is_file() and not _is_a_copy(path, here == folder, headers, weight_bytes):
                yield name

    return list(walk(folder, (folder.resolve(),)))


def _matches(name: str, patterns: Collection[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def _holds_the_model(folder: Path, config: dict[str, Any]) -> bool:
    """Such as an earlier output, or a backup."""
    if not any(path.suffix in (*_PICKLES, ".safetensors") for path in folder.iterdir()):
        return False
    try:
        other = read_json(folder / "config.json")
    except ValueError:
        return False
    ours, theirs = (each.get("text_config") or each for each in (config, other))
    return all(ours.get(key) == theirs.get(key) for key in _SIZES)


def _is_a_copy(path: Path, on_top: bool, headers: Mapping[str, Header], weight_bytes: int) -> bool:
    """Of the weights. A module's own, such as those in 2_Dense/, have other names and are far smaller."""
    if not on_top and (re.match(r"\d+_", path.parent.name) or (path.parent / "config.json").exists()):
        return False
    if _matches(path.name, ("*.index.json", "*.index.*.json", "pytorch_model*.bin")):
        return True
    if path.suffix in _PICKLES:  # which are never opened
        return (on_top and path.stem == "model") or 2 * path.stat().st_size >= weight_bytes
    if path.suffix != ".safetensors":
        return False
    if on_top and _matches(path.name, ("model.*", "model-*")):  # loaders would prefer it to the new shards
        return True
    try:
        with safe_open(path, "numpy") as file:
            return not headers.keys().isdisjoint(file.keys())
    except SafetensorError as error:
        raise ValueError(f"{path} is damaged or cut short ({error}). Restore it, or move it away.") from error
