"""The files in which a checkpoint may say how it is quantized, from a folder or the hub."""

from pathlib import Path
from typing import Any

import huggingface_hub

from .common import field
from .headers import read_headers, read_json

# AutoGPTQ and AutoAWQ once wrote only these, with no `quant_method`.
_OLDER_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}


def config_file(model: str, name: str, revision: str | None, fetch: bool = True) -> dict[str, Any] | None:
    """None if the model has no such file, or if it is only on the hub and `fetch` is off."""
    if Path(model).is_dir():
        return read_json(Path(model, name)) if Path(model, name).exists() else None
    if Path(model).exists() or model.startswith(("/", ".")):
        raise FileNotFoundError(f"{model} is not a folder")
    try:
        path = huggingface_hub.hf_hub_download(model, name, revision=revision, local_files_only=not fetch)
    except huggingface_hub.errors.EntryNotFoundError:
        return None
    return read_json(Path(path))


def text_config(config: dict[str, Any]) -> dict[str, Any]:
    return field(config, "text_config", {}) or config


def declared_config(model: str, revision: str | None, fetch: bool = True) -> dict[str, Any] | None:
    """The `quantization_config`, from the first place where a start would find one."""
    config = config_file(model, "config.json", revision, fetch) or {}
    return (
        field(config, "quantization_config", {})
        or config_file(model, "hf_quant_config.json", revision, fetch)
        or field(text_config(config), "quantization_config", {})
        or field(config, "compression_config", {})
        or older_config(model, revision, fetch)
    )


def older_config(model: str, revision: str | None, fetch: bool = True) -> dict[str, Any] | None:
    """One from an older tool's own file. That counts only beside packed tensors."""
    for name, method in _OLDER_FILES.items():
        config = config_file(model, name, revision, fetch)
        if config and any(tensor.endswith(".qweight") for tensor in read_headers(model, revision)):
            return {"quant_method": method} | config
    return None
