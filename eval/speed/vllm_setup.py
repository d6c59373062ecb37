"""Points vLLM at a generated checkpoint's config, and asks it which kernels it chose."""

import json
from pathlib import Path
from typing import Any

from torch import nn
from vllm import ModelRegistry
from vllm.model_executor.models.qwen3_moe import Qwen3MoeForCausalLM
from vllm.model_inspection import collect_layer_backends

from .backends import Backend
from .timing import ON_GPU


def engine_arguments(folder: Path, backend: Backend, experts: bool, **model_fields: Any) -> dict[str, Any]:
    """The arguments for a Qwen3-MoE model whose folder holds nothing but config.json."""
    name = Qwen3MoeForCausalLM.__name__
    # Given the class, vLLM does not start another process to inspect it.
    ModelRegistry.register_model(name, Qwen3MoeForCausalLM)
    config = {"architectures": [name], "model_type": "qwen3_moe", "dtype": "bfloat16"}
    (folder / "config.json").write_text(json.dumps(config | model_fields | backend.model_fields(experts)))
    return {"model": str(folder), "skip_tokenizer_init": True, **backend.engine_arguments(experts, ON_GPU)}


def kernels_of(module: nn.Module) -> str:
    found = [
        " ".join([layer.backend, *(f"{key}={value}" for key, value in layer.details)])
        for layer in collect_layer_backends(module)
    ]
    for layer in module.modules():
        method = getattr(layer, "quant_method", None)
        for form in getattr(method, "formats", {}).values():  # the plugin's
            found.append(f"{form.backend} {form.dtype}" + (" exact scales" if form.exact else ""))
        kernel = getattr(getattr(layer, "scheme", None), "kernel", None)
        if humming := getattr(kernel, "layer_config", None):  # it may have fallen back to another type
            found.append(f"a={humming.a_dtype}")
    return "; ".join(dict.fromkeys(found))
