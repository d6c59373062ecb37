"""What the tests of reloading share."""

from contextlib import contextmanager

import pytest
import torch
from vllm.model_executor.model_loader import get_model
from vllm.model_executor.model_loader.reload.inplace import reload_weights

from tests.support.compressed import (
    INT8_STATIC,
    edit_checkpoint,
    quantization_config,
    read_tensors,
    write_compressed,
)
from tests.support.engine import decoded_logprobs
from tests.support.models import random_tokens
from tests.support.plugin import model_context

PROMPTS = [random_tokens(length, seed=length) for length in (5, 19)]
# A dense layer, and one with experts. The biases are parameters that vLLM reloads in a way of their own.
SHAPE = dict(mlp_only_layers=[0], num_experts=4, attention_bias=True)
LAYER = "model.layers.1"
EXPERT, O_PROJ = f"{LAYER}.mlp.experts.2.up_proj", f"{LAYER}.self_attn.o_proj"
K_PROJ = f"{LAYER}.self_attn.k_proj"
IN_GRAPHS = dict(compilation_config={"cudagraph_capture_sizes": [1, 8, 32]}, kv_cache_memory_bytes=2**30)


def static_pair(floats, folder, inputs=INT8_STATIC):
    """The second has other input scales too."""
    config = quantization_config(inputs=inputs, symmetric=False)
    first, second = (write_compressed(source, folder / source.name, config) for source in floats)
    wider = {key: 1.3 * scale for key, scale in read_tensors(second).items() if key.endswith("input_scale")}
    return first, edit_checkpoint(second, second, wider)


def parameters(model):
    return {name: parameter.detach().cpu().clone() for name, parameter in model.named_parameters()}


def differing(model, expected):
    found = parameters(model)
    assert found.keys() == expected.keys()
    as_bytes = {name: [t[name].flatten().view(torch.uint8) for t in (found, expected)] for name in found}
    return [name for name, pair in as_bytes.items() if not torch.equal(*pair)]


def answers(llm):
    return torch.cat([decoded_logprobs(llm, [prompt])[0] for prompt in PROMPTS])


def sleep(llm, level):
    """vLLM asserts that the card has more free memory afterwards, which another process can spoil."""
    for _ in range(3):
        try:
            return llm.sleep(level)
        except AssertionError as error:
            if "Memory usage increased" not in str(error):
                raise
            llm.collective_rpc("wake_up")
    pytest.fail("other processes keep taking the memory that sleep frees")


@contextmanager
def reloadable(checkpoint, options=None, **arguments):
    """Yield a model with no engine, and its reload: of a folder, a dict of tensors, or its own path."""
    with model_context(checkpoint, options, **arguments) as config:
        model = get_model(vllm_config=config)

        def reload(source=None):
            given = (source.items(), None) if isinstance(source, dict) else (None, source and str(source))
            reload_weights(config, model, *given, is_checkpoint_format=True)

        yield model, reload


def without(tensors, ending):
    return {key: tensor for key, tensor in tensors.items() if not key.endswith(ending)}


def reload_folder(llm, checkpoint):
    llm.collective_rpc("reload_weights", kwargs={"weights_path": str(checkpoint)})


def with_uneven_column(checkpoint, folder):
    """Sound floats, whose best group scales would not fold."""
    weight = read_tensors(checkpoint)[f"{EXPERT}.weight"]
    weight[:, 3] *= 300
    return edit_checkpoint(checkpoint, folder, {f"{EXPERT}.weight": weight})
