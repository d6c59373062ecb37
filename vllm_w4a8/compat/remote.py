"""Configs and headers from Hugging Face's hub and from object storage, without the weights."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from huggingface_hub.errors import SafetensorsParsingError
from huggingface_hub.utils import filter_repo_objects
from vllm.config import LoadConfig, ModelConfig
from vllm.transformers_utils.repo_utils import file_or_path_exists, hf_api, list_repo_files, with_retry
from vllm.transformers_utils.runai_utils import list_safetensors

from ..checkpoints.headers import Header, checked_header, damaged_file, index_name, read_json, shards_among
from ..errors import NAME, listed

_T = TypeVar("_T")
_AT_ONCE = 8  # requests
_TRIES = 4  # of one request. A large model needs hundreds, and the hub limits their rate.


def hub_json(model: ModelConfig, name: str) -> dict[str, Any] | None:
    """Through the default cache, where vLLM keeps a model's configs even with `--download-dir`."""
    if not _asked(model, partial(file_or_path_exists, model.model, name, model.revision)):
        return None
    fetch = partial(
        hf_api().hf_hub_download, model.model, name, revision=model.revision, token=model.hf_token
    )
    return read_json(Path(_asked(model, partial(_retried, fetch, name))))


def hub_headers(model: ModelConfig, load: LoadConfig, consolidated: bool) -> dict[str, Header]:
    files = _asked(
        model, partial(list_repo_files, model.model, revision=model.revision, token=model.hf_token)
    )
    wanted = set(filter_repo_objects(files, ignore_patterns=load.ignore_patterns))
    index = hub_json(model, name) if (name := index_name(consolidated)) in files else None
    shards = shards_among(wanted, index, consolidated, f"{model.model}'s {name}")
    if missing := [shard for shard in shards if shard not in wanted]:
        raise ValueError(f"{NAME}: {name} lists {listed(missing)}, which {model.model} lacks or you ignore")
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        return dict(
            pair for pairs in pool.map(partial(_shard_headers, model), shards) for pair in pairs.items()
        )


def _shard_headers(model: ModelConfig, shard: str) -> dict[str, Header]:
    parse = hf_api().parse_safetensors_file_metadata
    fetch = partial(parse, model.model, shard, revision=model.revision, token=model.hf_token)
    try:
        tensors = _asked(model, partial(_retried, fetch, shard)).tensors
    except SafetensorsParsingError as error:
        damaged_file(f"{model.model}'s {shard}", error)
    return {name: checked_header(name, tensor.dtype, tensor.shape) for name, tensor in tensors.items()}


def _retried(fetch: Callable[[], _T], name: str) -> _T:
    return with_retry(fetch, f"Error retrieving {name}", _TRIES, fatal_errors=(SafetensorsParsingError,))


def _asked(model: ModelConfig, ask: Callable[[], _T]) -> _T:
    """The errors of the hub's HTTP client are not OSErrors, and that client differs between its releases."""
    try:
        return ask()
    except (OSError, SafetensorsParsingError):
        raise
    except Exception as error:
        raise OSError(f"{NAME}: cannot reach {model.model} on the hub ({error!r})") from error


def object_storage_headers(uri: str) -> dict[str, Header]:
    """Of every safetensors file there, as vLLM's loader for object storage reads them all."""
    # Optional: vLLM has already needed it for the config.
    from runai_model_streamer import DistributedStreamer
    from runai_model_streamer.safetensors_streamer.safetensors_pytorch import prepare_request

    if not (files := list_safetensors(uri)):
        return {}
    with DistributedStreamer() as streamer:
        found = prepare_request(streamer, files, None, discover_ranks=False)
    return {t.name: checked_header(t.name, t.dtype, t.shape) for _, tensors, _ in found for t in tensors}
