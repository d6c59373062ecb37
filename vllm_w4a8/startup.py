"""The steps that need the whole model: checking the load, hoisting norms, the compile key, the summary.

vLLM shows a quantization plugin one layer at a time. So we watch PyTorch build the model, and give that one
instance the `process_weights_after_loading` hook, which vLLM's loaders call on any module that has it.
"""

import functools
import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook
from vllm.config import CompilationMode, VllmConfig, get_current_vllm_config_or_none
from vllm.distributed import is_local_first_rank
from vllm.model_executor.model_loader import DefaultModelLoader, get_model_loader

from . import __version__
from .checkpoints import stream
from .checkpoints.checkpoint import REMEDY
from .linear import W4A8LinearMethod
from .method import W4A8Method, logger
from .model_patches.hoist import hoist_norms
from .options import NAME, Options
from .report import report


@functools.cache
def watch_for_models() -> None:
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
    """Stands in for two methods of one model until it has loaded. A later reload finds the originals."""

    def __init__(self, model: nn.Module, config: VllmConfig) -> None:
        self.model, self.config = model, config
        self.loading: str | None = None
        vars(model).update(load_weights=self.load_weights, process_weights_after_loading=self.finish)

    def detach(self) -> None:
        for name in ("w4a8_startup", "load_weights", "process_weights_after_loading"):
            vars(self.model).pop(name, None)

    def load_weights(self, weights: Iterable[tuple[str, Tensor]], *args: Any, **kwargs: Any) -> Any:
        model_class: Any = type(self.model)
        checkpoint = getattr(self.config.quant_config, "checkpoint", None)
        weights = stream.checked(weights, quantized=checkpoint is not None)
        if checkpoint is not None:
            weights = stream.translated(
                weights, checkpoint, cast(torch.dtype, self.config.model_config.dtype)
            )
        try:
            loaded = model_class.load_weights(self.model, self._watched(weights), *args, **kwargs)
        except (AssertionError, AttributeError, KeyError, RuntimeError) as error:
            if self.loading is None or isinstance(error, torch.OutOfMemoryError):
                raise
            raise ValueError(f"{NAME}: the model cannot take {self.loading} ({error!r}). {REMEDY}") from error
        if loaded is not None:
            _check_unquantized_tensors(self.model, set(loaded), self.config)
        return loaded

    def _watched(self, weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        """vLLM's own loaders do not say which tensor it was that did not fit."""
        for name, tensor in weights:
            self.loading = f"{name}, {tensor.dtype} {list(tensor.shape)}"
            yield name, tensor
            self.loading = None

    def finish(self) -> None:
        self.detach()
        if own_hook := getattr(self.model, "process_weights_after_loading", None):
            own_hook()
        options = Options.parse(self.config.additional_config)
        unhoisted = _reason_not_to_hoist(self.config, options)
        unhoisted = unhoisted or hoist_norms(self.model)
        _extend_compile_key(self.config, self.model, options)
        if is_local_first_rank():
            logger.info("%s%s", report(self.model), f" ({unhoisted})" if unhoisted else "")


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
    for name, layer in model.named_modules():
        method = getattr(layer, "quant_method", None)
        if isinstance(method, W4A8LinearMethod) and layer.bias is not None and f"{name}.bias" not in loaded:
            raise ValueError(f"{NAME}: the checkpoint lacks {name}.bias. {REMEDY}")
        if isinstance(method, W4A8Method):  # these check for themselves, part by part
            loaded.update(f"{name}.{key}" for key, _ in layer.named_parameters())
            if hasattr(layer, "pop_missing_shards"):
                layer.pop_missing_shards()
    aliases = dict(model.named_parameters(remove_duplicate=False))  # a parameter loads under any of its names
    filled = {id(aliases[name]) for name in loaded if name in aliases}
    loaded.update(name for name, parameter in aliases.items() if id(parameter) in filled)
    try:
        loader.track_weights_loading(model, loaded, quantized=True)
    except ValueError as error:
        raise ValueError(f"{NAME}: {error}. {REMEDY}") from None


def _extend_compile_key(config: VllmConfig, model: nn.Module, options: Options) -> None:
    """vLLM's cache key covers `additional_config`, but neither a plugin's version nor what it decides."""
    methods = [getattr(layer, "quant_method", None) for layer in model.modules()]
    layers = [(m.site.name, m.describe()) for m in methods if isinstance(m, W4A8Method)]
    key = f"{NAME}.compile_key"
    assert isinstance(config.additional_config, dict)  # `Options.parse` has checked
    earlier = config.additional_config.get(key, {}).get("layers")  # a target model's, if this is its draft
    digest = hashlib.sha256(repr((earlier, layers)).encode()).hexdigest()
    factors = {"version": __version__, "options": asdict(options), "layers": digest}
    # A model within a model compiles under its own copy of the config.
    for holder in (config, *(vars(module).get("vllm_config") for module in model.modules())):
        if isinstance(holder, VllmConfig) and isinstance(holder.additional_config, dict):
            holder.additional_config = {**holder.additional_config, key: factors}
