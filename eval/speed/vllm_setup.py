"""Points vLLM at a generated checkpoint's config, sets its CUDA graphs, and asks which kernels it chose."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn
from vllm import LLM, ModelRegistry
from vllm.model_inspection import collect_layer_backends

from .backends import Backend
from .shapes import GLM, GPT_OSS, QWEN3, QWEN3_5
from .timing import ON_GPU
from .weights import Tensors

_TYPES = {torch.bfloat16: "BF16", torch.float32: "F32", torch.uint8: "U8"}
_CLASSES = {
    QWEN3: "Qwen3MoeForCausalLM",
    QWEN3_5: "Qwen3_5MoeForCausalLM",
    GLM: "Glm4MoeForCausalLM",
    GPT_OSS: "GptOssForCausalLM",
}


def engine_arguments(folder: Path, backend: Backend, experts: bool, **model_fields: Any) -> dict[str, Any]:
    """The arguments for a model whose folder holds no weights. It is Qwen3-MoE by default."""
    config = {"model_type": QWEN3, "dtype": "bfloat16"} | backend.model_fields(experts) | model_fields
    name = _CLASSES[config["model_type"]]
    # Given the class, vLLM does not start another process to inspect it.
    ModelRegistry.register_model(name, ModelRegistry.models[name].load_model_cls())
    (folder / "config.json").write_text(json.dumps(config | {"architectures": [name]}))
    return {"model": str(folder), "skip_tokenizer_init": True, **backend.engine_arguments(experts, ON_GPU)}


def write_headers(folder: Path, tensors: Tensors) -> None:
    """A sparse file without the values. By its headers the plugin knows stacked experts before they come."""
    headers, end = {}, 0
    for name, tensor in tensors:
        span = end, (end := end + tensor.nbytes)
        headers[name] = {"dtype": _TYPES[tensor.dtype], "shape": tensor.shape, "data_offsets": span}
    text = json.dumps(headers).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + end)


def graph_arguments(prefill_tokens: list[int], decode_requests: list[int]) -> dict[str, Any]:
    """Capture CUDA graphs for just these steps."""
    if not ON_GPU:
        return {}
    return {
        "compilation_config": {
            "prefill_cudagraph_capture_token_sizes": prefill_tokens,
            "decode_cudagraph_capture_request_sizes": decode_requests,
        },
        # At a size that has a graph, FlashAttention keeps a float32 output for each split: 32 by default.
        "attention_config": {"flash_attn_max_num_splits_for_cuda_graph": 4},
    }


@contextlib.contextmanager
def without_graphs(llm: LLM) -> Iterator[None]:
    """Steps run as they do at a size that has no graph. A second engine for that would not fit in memory."""

    def switch(worker: Any, on: bool) -> None:
        if ON_GPU:
            graphs = worker.model_runner.cudagraph_manager
            if graphs._graphs_captured == on:
                raise RuntimeError("the engine has captured no CUDA graphs")
            graphs._graphs_captured = on

    llm.collective_rpc(switch, args=(False,))
    try:
        yield
    finally:
        llm.collective_rpc(switch, args=(True,))


def kernels_of(module: nn.Module) -> str:
    found = [
        " ".join([layer.backend, *(f"{key}={value}" for key, value in layer.details)])
        for layer in collect_layer_backends(module)
    ]
    for layer in module.modules():
        method = getattr(layer, "quant_method", None)
        for form in getattr(method, "formats", {}).values():  # the plugin's
            found.append(
                f"{form.backend} {form.activation.element.dtype}" + (" exact scales" if form.exact else "")
            )
        if getattr(method, "formats", None) and getattr(method, "is_monolithic", False):
            found.append("fused top-k")
        kernel = getattr(getattr(layer, "scheme", None), "kernel", None)
        if humming := getattr(kernel, "layer_config", None):  # it may have fallen back to another type
            found.append(f"a={humming.a_dtype}")
    return "; ".join(dict.fromkeys(found))
