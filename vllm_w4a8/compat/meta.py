"""Builds a model on the meta device, and leaves no trace of it in vLLM's config or its caches."""

import copy
import operator
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast

import torch
from vllm.config import CompilationMode, ModelConfig, VllmConfig
from vllm.distributed import parallel_state
from vllm.model_executor.layers import rotary_embedding
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.model_executor.models import registry
from vllm.model_executor.models import utils as model_utils
from vllm.model_executor.offloader import get_offloader, set_offloader
from vllm.utils.torch_utils import set_default_torch_dtype


class Blueprint:
    """What vLLM builds one model from. It is copied before the first build, because models change it."""

    def __init__(self, vllm_config: VllmConfig, model_config: ModelConfig, prefix: str = "") -> None:
        speculative = vllm_config.speculative_config
        self.is_draft = speculative is not None and model_config is not speculative.target_model_config
        self.vllm_config, self.model_config = _copied(vllm_config, model_config)
        self.prefix, self.dtype = prefix, cast(torch.dtype, model_config.dtype)
        # vLLM's switch for the check of missing tensors.
        extra = vllm_config.load_config.model_loader_extra_config
        self.tracks = not isinstance(extra, dict) or extra.get("enable_weights_track") is not False

    def build(self) -> Any:
        config, model_config = _copied(self.vllm_config, self.model_config)
        config.compilation_config.mode = CompilationMode.NONE
        config.device_config.device = torch.device("meta")
        with (
            isolated(),
            set_default_torch_dtype(self.dtype),
            torch.device("meta"),
        ):
            return initialize_model(config, model_config=model_config, prefix=self.prefix)


def _copied(config: VllmConfig, model_config: ModelConfig) -> tuple[VllmConfig, ModelConfig]:
    """A draft's config holds its target's layers, and the parallel config the ranks' connections."""
    layers, parallel = config.compilation_config.static_forward_context, config.parallel_config
    return copy.deepcopy(
        (config, model_config), {id(layers): dict(layers), id(parallel): copy.copy(parallel)}
    )


@contextmanager
def isolated() -> Iterator[None]:
    """The next model would be handed the rotary tables of this one."""
    caches: list[dict[Any, Any]] = [rotary_embedding._ROPE_DICT, model_utils._model_to_pp_missing_layer_names]
    saved, offloader = [dict(cache) for cache in caches], get_offloader()
    set_offloader(None)
    try:
        yield
    finally:
        set_offloader(offloader)
        for cache, content in zip(caches, saved, strict=True):
            cache.clear()
            cache.update(content)


@contextmanager
def in_one_process() -> Iterator[None]:
    """vLLM inspects a model class in a new interpreter, which is slow, only to keep CUDA unstarted."""
    stock, registry._run_in_subprocess = registry._run_in_subprocess, operator.call  # type: ignore[assignment]
    try:
        yield
    finally:
        registry._run_in_subprocess = stock


@contextmanager
def as_first_rank(ranks: int) -> Iterator[None]:
    """Layers are built as on the first of this many tensor-parallel ranks. The others do not exist."""
    with tempfile.TemporaryDirectory() as folder:
        parallel_state.init_distributed_environment(1, 0, f"file://{folder}/ranks", 0, "gloo")
        try:
            parallel_state.initialize_model_parallel(1, 1)
            for group in filter(None, (parallel_state._TP, parallel_state._EP)):
                group.world_size, group.ranks = ranks, list(range(ranks))
            yield
        finally:
            parallel_state.destroy_model_parallel()
            parallel_state.destroy_distributed_environment()
