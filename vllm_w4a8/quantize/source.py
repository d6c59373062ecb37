"""The checkpoint that is being quantized, read a tensor at a time."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from safetensors import SafetensorError, safe_open
from torch import Tensor

INDEX = "model.safetensors.index.json"
# The tokenizer, chat templates, processors, generation defaults, licence and the model's own code.
_COMPANIONS = ("*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken", "*.py", "LICENSE*", "NOTICE*")


class Source:
    def __init__(self, model: str) -> None:
        self.folder = Path(model) if Path(model).is_dir() else _download(model)
        self.config = _read_json(self.folder / "config.json")
        if any(
            part.get("quantization_config") for part in (self.config, self.config.get("text_config") or {})
        ):
            raise ValueError(f"{model} is quantized already. Give its BF16, FP16 or FP32 checkpoint.")
        names = {"model.safetensors"}
        if (self.folder / INDEX).exists():
            names = set(_read_json(self.folder / INDEX).get("weight_map", {}).values())
        self.shards = [self.folder / name for name in sorted(names)]
        self.files: dict[str, Path] = {}
        for shard in self.shards:
            if shard.parent != self.folder or not shard.is_file():
                raise FileNotFoundError(f"{model} has no {shard.name}. Only safetensors weights are read.")
            with _opened(shard) as file:
                self.files |= dict.fromkeys(file.keys(), shard)

    def read(self, keys: Iterable[str]) -> Iterator[tuple[str, Tensor]]:
        """The tensors, shard by shard."""
        wanted = defaultdict(list)
        for key in keys:
            if key not in self.files:
                raise ValueError(f"{self.folder} has no tensor {key}")
            wanted[self.files[key]].append(key)
        for shard, names in wanted.items():
            with _opened(shard) as file:
                yield from ((name, file.get_tensor(name)) for name in names)

    def companions(self) -> list[Path]:
        """The files that the output needs unchanged, relative to the folder."""
        paths = {path for pattern in _COMPANIONS for path in self.folder.glob(pattern)}
        paths |= set(self.folder.glob("additional_chat_templates/*.jinja"))
        kept = (
            p for p in paths if p.is_file() and p.name != "config.json" and not p.name.endswith(".index.json")
        )
        return sorted(path.relative_to(self.folder) for path in kept)


def _download(model: str) -> Path:
    if Path(model).is_absolute() or model.startswith(".") or Path(model).exists():
        raise FileNotFoundError(f"the model {model} is not a folder")
    try:
        return Path(snapshot_download(model, allow_patterns=["model*.safetensors", *_COMPANIONS]))
    except (OSError, ValueError) as error:
        raise ValueError(f"{model} is not a folder, and it did not load from the hub: {error}") from error


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not JSON: {error}") from error


@contextmanager
def _opened(shard: Path) -> Iterator[Any]:
    try:
        with safe_open(shard, "pt") as file:
            yield file
    except SafetensorError as error:
        raise ValueError(f"{shard} is damaged or cut short: {error}") from error
