"""The steps that need the whole model: checking the load, hoisting norms, the compile key, the summary.

vLLM shows a quantization plugin one layer at a time. So we watch PyTorch build the model, and give that one
instance the `process_weights_after_loading` hook, which vLLM's loaders call on any module that has it.
"""

import functools
import hashlib
from dataclasses import asdict
from typing import Any, cast

import torch
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from vllm.compilation import backends
from vllm.config import CompilationMode, VllmConfig, get_current_vllm_config_or_none
from vllm.distributed import is_local_first_rank
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.model_loader import DefaultModelLoader, get_model_loader

from . import __version__
from .balancing import check_experts_can_move
from .checkpoints.common import damaged
from .checkpoints.stream import Stream, Tensors
from .linear import W4A8LinearMethod
from .lora import warn_of_smoothing
from .method import W4A8Method, logger, methods_of
from .model_patches.hoist import hoist_norms
from .model_patches.router import hoisted_router
from .options import NAME, Options
from .pickles import check_no_pickles
from .reloading import Reloads, check_bias
from .report import report


def watch_for_model(layer: nn.Module, quant_config: QuantizationConfig) -> None:
    """Start up the model that this layer is being built for."""
    vars(layer)["w4a8_config"] = quant_config
    _install_hook()


@functools.cache
def _install_hook() -> None:
    register_module_module_registration_hook(_on_new_child)


def _on_new_child(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if not hasattr(type(parent), "compute_logits"):
        return
    config = get_current_vllm_config_or_none()
    if config is None or config.quant_config is None or config.quant_config.get_name() != NAME:
        return
    if "w4a8_startup" not in vars(parent):
        vars(parent)["w4a8_startup"] = _Startup(parent, config)
    # A multimodal model holds a language model; only the outermost one starts up.
    for inner in child.modules() if child is not None else ():
        if inner is not parent and (startup := vars(inner).get("w4a8_startup")):
            startup.detach()


class _Startup:
    """Stands in for two methods of one model until it has loaded. Then `Reloads` does."""

    def __init__(self, model: nn.Module, config: VllmConfig) -> None:
        self.model, self.config = model, config
        vars(model).update(load_weights=self.load_weights, process_weights_after_loading=self.finish)

    def detach(self) -> None:
        for name in ("w4a8_startup", "load_weights", "process_weights_after_loading"):
            vars(self.model).pop(name, None)

    @functools.cached_property
    def stream(self) -> Stream | None:
        """None for a draft model that is not under the flag: vLLM builds that with its target's config."""
        for layer in self.model.modules():
            if quant_config := vars(layer).get("w4a8_config"):
                return Stream(quant_config.checkpoint, cast(torch.dtype, self.config.model_config.dtype))
        return None

    def load_weights(self, weights: Tensors, *args: Any, **kwargs: Any) -> Any:
        if self.stream is None:
            return cast(Any, type(self.model)).load_weights(self.model, weights, *args, **kwargs)
        check_no_pickles(self.config.model_config, self.config.load_config)  # before the first is read
        loaded = self.stream.load(self.model, weights, *args, **kwargs)
        if loaded is not None:
            _check_unquantized_tensors(self.model, set(loaded), self.config)
        return loaded

    def finish(self) -> None:
        self.detach()
        if own_hook := getattr(self.model, "process_weights_after_loading", None):
            own_hook()
        if self.stream is None:
            return
        check_experts_can_move(self.model)
        options = Options.parse(self.config.additional_config)
        unhoisted = _reason_not_to_hoist(self.config, options)
        unhoisted = unhoisted or hoist_norms(self.model)
        _extend_compile_key(self.config, self.model, options)
        Reloads(self.model, self.config, self.stream)
        if is_local_first_rank():
            logger.info("%s%s", report(self.model), f" ({unhoisted})" if unhoisted else "")
            if self.config.lora_config and self.stream.checkpoint:
                warn_of_smoothing(self.model, self.stream.checkpoint)


def _reason_not_to_hoist(config: VllmConfig, options: Options) -> str | None:
    if options.hoist is False:
        return "switched off"
    compilation = config.compilation_config
    fused = compilation.pass_config.fuse_allreduce_rms
    fused = fused and compilation.mode == CompilationMode.VLLM_COMPILE
    if fused and config.parallel_config.tensor_parallel_size > 1 and options.hoist is None:
        return 'vLLM fuses the all-reduce into them; "hoist": true takes them over'
    return "LoRA adapters read unquantized inputs" if config.lora_config else None


def _check_unquantized_tensors(model: nn.Module, loaded: set[str], config: VllmConfig) -> None:
    """Run the check for missing tensors that vLLM skips for quantized models, unless the user has set it."""
    loader = get_model_loader(config.load_config)
    if not isinstance(loader, DefaultModelLoader) or loader.enable_weights_track is not None:
        return
    is_draft = config.speculative_config is not None and backends.model_tag != "backbone"
    for name, layer in model.named_modules():
        method = getattr(layer, "quant_method", None)
        if isinstance(method, W4A8LinearMethod):
            check_bias(layer, came=f"{name}.bias" in loaded)
        # Ours check for themselves, part by part. A draft is lent its target's embedding and head later.
        if isinstance(method, W4A8Method) or (is_draft and isinstance(layer, VocabParallelEmbedding)):
            loaded.update(f"{name}.{key}" for key, _ in layer.named_parameters())
    aliases = dict(model.named_parameters(remove_duplicate=False))  # a parameter loads under any of its names
    filled = {id(aliases[name]) for name in loaded if name in aliases}
    loaded.update(name for name, parameter in aliases.items() if id(parameter) in filled)
    try:
        loader.track_weights_loading(model, loaded, quantized=True)
    except ValueError as error:
        damaged(str(error))


def _extend_compile_key(config: VllmConfig, model: nn.Module, options: Options) -> None:
    """vLLM's cache key covers `additional_config`, but neither a plugin's version nor what it decides."""
    layers = [(method.site.name, method.describe()) for method in methods_of(model)]
    key = f"{NAME}.compile_key"
    assert isinstance(config.additional_config, dict)  # `Options.parse` has checked
    earlier = config.additional_config.get(key, {}).get("layers")  # a target model's, if this is its draft
    routers = [name for name, module in model.named_modules() if hoisted_router(module) is not None]
    digest = hashlib.sha256(repr((earlier, layers, routers)).encode()).hexdigest()
    factors = {"version": __version__, "options": asdict(options), "layers": digest}
    # A model within a model compiles under its own copy of the config.
    for holder in (config, *(vars(module).get("vllm_config") for module in model.modules())):
        if isinstance(holder, VllmConfig) and isinstance(holder.additional_config, dict):
            holder.additional_config = {**holder.additional_config, key: factors}
