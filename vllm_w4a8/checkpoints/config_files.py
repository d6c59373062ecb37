"""The files in which a checkpoint may say how it is quantized."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from .formats.fields import field
from .headers import Headers, read_headers, read_json

# Gives one of a checkpoint's JSON files by its name, or None if it has no such file.
Files = Callable[[str], dict[str, Any] | None]

# AutoGPTQ and AutoAWQ once wrote only these, with no `quant_method`.
_OLDER_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}


def json_in(folder: str, name: str) -> dict[str, Any] | None:
    return read_json(Path(folder, name)) if Path(folder, name).exists() else None


def text_config(config: dict[str, Any]) -> dict[str, Any]:
    return field(config, "text_config", {}) or config


def declared_config(folder: str, revision: None = None) -> dict[str, Any] | None:
    """The `quantization_config` of a folder in transformers' layout."""
    files = partial(json_in, folder)
    return config_among(files) or older_config(files, read_headers(folder))


def config_among(files: Files, consolidated: bool = False) -> dict[str, Any] | None:
    """From the first place where vLLM would find one. `consolidated` is Mistral's layout."""
    if consolidated and (params := files("params.json")) is not None:
        return field(params, "quantization", {}) or field(params, "quantization_config", {}) or None
    config = files("config.json") or {}
    return (
        field(config, "quantization_config", {})
        or files("hf_quant_config.json")
        or field(text_config(config), "quantization_config", {})
        or field(config, "compression_config", {})
        or None
    )


def older_config(files: Files, headers: Headers) -> dict[str, Any] | None:
    """One from an older tool's own file. That counts only beside packed tensors."""
    for name, method in _OLDER_FILES.items() if any(t.endswith(".qweight") for t in headers) else ():
        if config := files(name):
            return {"quant_method": method} | config
    return None
