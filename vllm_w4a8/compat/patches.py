"""The methods of vLLM's that the plugin wraps. Without the flag, none changes what an engine does."""

import copy
import functools
from collections.abc import Callable
from typing import Any

from torch import nn
from vllm.config import LoadConfig, ModelConfig, VllmConfig
from vllm.model_executor.model_loader import weight_utils
from vllm.model_executor.model_loader.base_loader import BaseModelLoader
from vllm.model_executor.model_loader.reload import inplace
from vllm.transformers_utils.model_arch_config_convertor import ModelArchConfigConvertorBase
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.core import EngineCore
from vllm.v1.engine.llm_engine import LLMEngine

from ..errors import NAME, warn_once

Creator = Callable[[Callable[[], nn.Module], VllmConfig, ModelConfig, str], nn.Module]

RELOADS = "w4a8_reloads"  # the attribute of a model under the flag


@functools.cache
def wrap_model_creation(create: Creator) -> None:
    """vLLM shows a quantization plugin one layer at a time. This gives it each model, whatever its class."""
    stock = BaseModelLoader.create_model

    @functools.wraps(stock)
    def create_model(
        self: Any, vllm_config: VllmConfig, model_config: ModelConfig, prefix: str = ""
    ) -> nn.Module:
        build = functools.partial(stock, self, vllm_config, model_config, prefix)
        flagged = NAME in (model_config.quantization, getattr(vllm_config.model_config, "quantization", None))
        if not flagged and isinstance(options := vllm_config.additional_config, dict) and options.get(NAME):
            warn_once(f"{NAME}: its options do nothing without --quantization {NAME}")
        return create(build, vllm_config, model_config, prefix) if flagged else build()

    BaseModelLoader.create_model = create_model  # type: ignore[method-assign]


@functools.cache
def wrap_modelopt_config() -> None:
    """Let a ModelOpt W4A8_AWQ checkpoint whose only config is `hf_quant_config.json` reach the plugin.

    vLLM raises on that algorithm's name before it asks any plugin. With the fields at the top, as newer
    exports have them, it asks. Without the flag such a checkpoint is still refused, by vLLM's own method.
    """
    stock = ModelArchConfigConvertorBase.get_quantization_config

    @functools.wraps(stock)
    def get_quantization_config(self: Any) -> Any:
        config = getattr(self.hf_config, "quantization_config", None)
        nested = config.get("quantization") if isinstance(config, dict) else None
        if isinstance(config, dict) and isinstance(nested, dict) and nested.get("quant_algo") == "W4A8_AWQ":
            config.update(config.pop("quantization"), quant_method="modelopt")
        return stock(self)

    ModelArchConfigConvertorBase.get_quantization_config = get_quantization_config  # type: ignore[method-assign]


@functools.cache
def wrap_reloading() -> None:
    """A model sees nothing of tensors in the kernels' format, nor of a failure outside its own methods."""
    stock = inplace.reload_weights_from_iterator

    @functools.wraps(stock)
    def reload_weights_from_iterator(
        vllm_config: VllmConfig,
        model: nn.Module,
        weights_iterator: Any,
        is_checkpoint_format: bool,
        **more: Any,
    ) -> None:
        if (reloads := getattr(model, RELOADS, None)) is None:
            return stock(vllm_config, model, weights_iterator, is_checkpoint_format, **more)
        with reloads.reloading(weights_iterator, is_checkpoint_format) as weights:
            return stock(vllm_config, model, weights, is_checkpoint_format, **more)

    inplace.reload_weights_from_iterator = reload_weights_from_iterator  # type: ignore[assignment]


@functools.cache
def wrap_engines(guard: Callable[[Any], None]) -> None:
    """Show `guard` each engine core and each front end under the flag, as it starts.

    A core loads plugins inside its `__init__`, so the hook is a later step of that.
    """
    for owner, name in (EngineCore, "_initialize_kv_caches"), (LLMEngine, "__init__"), (AsyncLLM, "__init__"):
        setattr(owner, name, _followed_by(getattr(owner, name), guard))


def _followed_by(stock: Callable[..., Any], guard: Callable[[Any], None]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = stock(self, *args, **kwargs)
        if self.vllm_config.model_config.quantization == NAME:
            guard(self)
        return result

    return method


@functools.cache
def wrap_config_reading() -> None:
    """The plan reads `--quantization-config`, with which vLLM would add methods or refuse an `ignore`."""
    stock = weight_utils.get_quant_config

    @functools.wraps(stock)
    def get_quant_config(model_config: ModelConfig, load_config: LoadConfig) -> Any:
        if model_config.quantization == NAME:
            model_config = copy.copy(model_config)
            model_config.quantization_config = None
        return stock(model_config, load_config)

    weight_utils.get_quant_config = get_quant_config
