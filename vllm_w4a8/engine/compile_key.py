"""vLLM's compile cache key covers `additional_config`, but neither a plugin's version nor what it decides."""

import hashlib
from dataclasses import asdict

from torch import nn
from vllm.config import VllmConfig

from .. import __version__
from ..layers.base import methods_of
from ..layers.float_gemv import linears_on_gemv
from ..model_patches.hoist import edges_of, norms_of
from ..model_patches.router import hoisted_router
from ..options import COMPILE_KEY, Options


def extend_compile_key(config: VllmConfig, model: nn.Module, options: Options) -> None:
    layers = [(method.info.name, method.traced_facts()) for method in methods_of(model)]
    delegated = [
        (name, scheme.method, scheme.weight, scheme.activation)
        for name, layer in model.named_modules()
        if (scheme := vars(layer).get("w4a8_delegated"))
    ]
    routers = [name for name, module in model.named_modules() if hoisted_router(module) is not None]
    assert isinstance(config.additional_config, dict)  # `Options.parse` has checked
    earlier = config.additional_config.get(COMPILE_KEY, {}).get("layers")  # a target's, if this is its draft
    facts = earlier, layers, delegated, norms_of(model), edges_of(model), routers, linears_on_gemv(model)
    digest = hashlib.sha256(repr(facts).encode()).hexdigest()
    factors = {"version": __version__, "options": asdict(options), "layers": digest}
    # A model within a model compiles under its own copy of the config.
    for holder in (config, *(vars(module).get("vllm_config") for module in model.modules())):
        if isinstance(holder, VllmConfig) and isinstance(holder.additional_config, dict):
            holder.additional_config = {**holder.additional_config, COMPILE_KEY: factors}
