"""Finds the checkpoint that vLLM's loader will read."""

from pathlib import Path
from typing import Any, NoReturn

from vllm import envs
from vllm.config import LoadConfig, ModelConfig
from vllm.model_executor.model_loader import DefaultModelLoader, RunaiModelStreamerLoader
from vllm.model_executor.model_loader.weight_utils import (
    filter_files_not_needed_for_inference,
    maybe_download_from_modelscope,
)
from vllm.transformers_utils.repo_utils import is_mistral_model_repo, list_filtered_repo_files
from vllm.transformers_utils.runai_utils import is_runai_obj_uri

from ..checkpoints.checkpoint import Checkpoint
from ..checkpoints.config_files import Files, config_among, json_in, older_config
from ..checkpoints.headers import Headers, headers_of_files, read_headers, shards_in
from ..errors import NAME
from .remote import hub_headers, hub_json, object_storage_headers

# By `--load-format`.
_PICKLES, _PICKLES_AS_A_LAST_RESORT = ("pt", "npcache"), ("auto", "hf")
_DEFAULT_LOADER = ("auto", "hf", "mistral", "safetensors", "fastsafetensors", "instanttensor")
_FINDS_THE_LAYOUT = ("auto", "dummy")
_STREAMER, _BY_RANK = "runai_streamer", ("sharded_state", "runai_streamer_sharded")


def find_checkpoint(
    model: ModelConfig, load: LoadConfig, declared: dict[str, Any] | None, download: bool
) -> Checkpoint:
    """`declared` is the `quantization_config` that vLLM found. Without `download`, no weights come."""
    headers = find_headers(model, load, download)
    return Checkpoint(declared or older_config(_json_files(model, load), headers), headers)


def find_declared(model: ModelConfig, load: LoadConfig, headers: Headers) -> dict[str, Any] | None:
    """The `quantization_config` as the files have it, whatever the user has overridden."""
    files = _json_files(model, load)
    return config_among(files, _is_consolidated(model, load)) or older_config(files, headers)


def find_headers(model: ModelConfig, load: LoadConfig, download: bool) -> Headers:
    """Empty if there are no safetensors to be seen, as for dummy weights without files.

    With `download`, the loader itself fetches and lists the files, unless it makes dummy weights.
    """
    if load.load_format in _PICKLES:
        raise ValueError(f"{NAME} does not unpickle weights, as --load-format {load.load_format} would")
    if load.load_format in _BY_RANK:  # these files hold no checkpoint's tensors
        return {}
    if is_runai_obj_uri(source := model.model_weights or model.model):
        return object_storage_headers(source)
    if not Path(model.model).is_dir() and model.model.startswith(("/", ".")):
        raise FileNotFoundError(f"{model.model} is not a folder")
    if download and load.load_format == _STREAMER:
        return headers_of_files(RunaiModelStreamerLoader(load)._prepare_weights(source, model.revision))
    top = _top_files(model)
    if top and not any(name.endswith((".safetensors", ".safetensors.index.json")) for name in top):
        pickles = filter_files_not_needed_for_inference([n for n in top if n.endswith((".bin", ".pt"))])
        if pickles and load.load_format in _PICKLES_AS_A_LAST_RESORT:
            _refuse_pickles(model, pickles)
        return {}
    if download and load.load_format in _DEFAULT_LOADER:
        return headers_of_files(_loaders_files(model, load))
    if (folder := _folder(model, load)) is not None:
        return read_headers(folder, _is_consolidated(model, load))
    return hub_headers(model, load, _is_consolidated(model, load))


def _loaders_files(model: ModelConfig, load: LoadConfig) -> list[str]:
    if Path(model.model).is_dir():  # vLLM reads an index of any size, and follows links out of the folder
        shards_in(Path(model.model), _is_consolidated(model, load))
    _, files, safe, _ = DefaultModelLoader(load)._prepare_weights(
        model.model, None, model.revision, True, None
    )
    return files if safe else _refuse_pickles(model, files)


def _refuse_pickles(model: ModelConfig, files: list[str]) -> NoReturn:
    raise ValueError(
        f"{NAME} does not unpickle weights, and {model.model} has {Path(min(files)).name} "
        "in place of safetensors. Save the model as safetensors."
    )


def _top_files(model: ModelConfig) -> list[str]:
    """Empty if the hub cannot be reached. Its cache may still have the weights."""
    if (folder := Path(model.model)).is_dir():  # vLLM lists a path once, and a folder may have changed since
        return [file.name for file in folder.iterdir()]
    return [name for name in list_filtered_repo_files(model.model, ["*"], model.revision) if "/" not in name]


def _is_consolidated(model: ModelConfig, load: LoadConfig) -> bool:
    if load.load_format in _FINDS_THE_LAYOUT:
        return is_mistral_model_repo(model.model, model.revision)
    return load.load_format == "mistral"


def _folder(model: ModelConfig, load: LoadConfig) -> str | None:
    """One that has the model's JSON files at least. None for a model on Hugging Face's hub."""
    if envs.VLLM_USE_MODELSCOPE:
        return maybe_download_from_modelscope(
            model.model, model.revision, load.download_dir, None, ["*.json"]
        )
    return model.model if Path(model.model).is_dir() else None


def _json_files(model: ModelConfig, load: LoadConfig) -> Files:
    def read(name: str) -> dict[str, Any] | None:
        folder = _folder(model, load)
        return hub_json(model, name) if folder is None else json_in(folder, name)

    return read
