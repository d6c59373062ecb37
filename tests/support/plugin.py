"""The engine with the flag on, and ways to look inside it."""

import io
import logging
import multiprocessing
import tempfile
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager

import torch
import vllm.logger
from vllm import EngineArgs
from vllm.config import LoggingConfig, set_current_vllm_config
from vllm.distributed import (
    destroy_distributed_environment,
    destroy_model_parallel,
    init_distributed_environment,
    initialize_model_parallel,
)

from tests.support.engine import engine
from vllm_w4a8.errors import warn_once
from vllm_w4a8.layers.select import SingleLayers
from vllm_w4a8.planning.building import answered_by


def w4a8_engine(model, options=None, **arguments):
    """Float32 by default, which keeps the engine's own rounding out of comparisons."""
    arguments = dict(dtype="float32") | arguments
    additional = arguments.pop("additional_config", {}) | {"w4a8_moe": options or {}}
    return engine(model, quantization="w4a8_moe", additional_config=additional, **arguments)


def engine_config(model, options=None, **arguments):
    """What vLLM makes of these arguments, with no engine behind it."""
    defaults = dict(quantization="w4a8_moe", additional_config={"w4a8_moe": options or {}}, dtype="float32")
    defaults |= dict(skip_tokenizer_init=True, enforce_eager=True, max_model_len=512)
    return EngineArgs(str(model), **(defaults | arguments)).create_engine_config()


@contextmanager
def model_context(model, options=None, **arguments):
    """Yield the engine's config, with all set up that loading and running a model needs."""
    config = engine_config(model, options, **arguments)
    with tempfile.TemporaryDirectory() as folder, set_current_vllm_config(config), torch.no_grad():
        init_distributed_environment(1, 0, f"file://{folder}/rendezvous", 0, "gloo")
        try:
            initialize_model_parallel(1, 1)
            yield config
        finally:
            destroy_model_parallel()
            destroy_distributed_environment()


@contextmanager
def layer_context(model, options=None, **arguments):
    """The same for single layers. Around a model, it would answer what an engine leaves to the config."""
    with model_context(model, options, **arguments) as config, answered_by(SingleLayers()):
        yield config


def in_new_processes(function, argument_lists):
    """Futures of `function(*arguments)`, run side by side. They end before this returns."""
    with ProcessPoolExecutor(len(argument_lists), multiprocessing.get_context("spawn")) as pool:
        return [pool.submit(function, *arguments) for arguments in argument_lists]


def load_model(model, options=None, **arguments):
    """The model as vLLM's loader leaves it. This is quicker than an engine."""
    from vllm.model_executor.model_loader import get_model

    with model_context(model, options, **arguments) as config:
        return get_model(vllm_config=config)


def model_of(llm):
    """The model of an engine that runs in this process."""
    return llm.llm_engine.model_executor.driver_worker.get_model()


def distance(logprobs, expected) -> float:
    """The mean absolute difference at the median position. A near tie in routing moves only a few."""
    return (logprobs - expected).abs().mean(-1).median().item()


@contextmanager
def counted_quantizations():
    """Count, as they run, our norms by what they write, and separate quantizations."""
    counts = Counter()
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, record_shapes=True) as profile:
        yield counts
    for event in profile.events():
        if event.name == "w4a8::quantize_rows":
            norm_weight_shape, keep_normed = event.input_shapes[2], event.concrete_inputs[7]
            counts["fused" if norm_weight_shape else "separate"] += 1
            counts["kept"] += keep_normed
        elif event.name == "w4a8::norm_rows":
            counts["unquantized"] += 1
        elif event.name == "w4a8::route_rows":
            counts.update(("fused", "kept", "routed"))


@contextmanager
def plugin_log():
    """What the plugin logs meanwhile, in a `StringIO`, whatever earlier tests have logged once."""
    vllm.logger.configure_logging_if_needed(LoggingConfig())  # later, this would remove the handler
    warn_once.cache_clear()
    handler, logger = logging.StreamHandler(io.StringIO()), logging.getLogger("vllm.w4a8_moe")
    logger.addHandler(handler)
    try:
        yield handler.stream
    finally:
        logger.removeHandler(handler)


def _softmax_top_k(hidden_states, gating_output, topk, renormalize):
    weights, ids = gating_output.float().softmax(-1).topk(topk)
    return weights / weights.sum(-1, keepdim=True) if renormalize else weights, ids.int()


OWN_ROUTING = dict(custom_routing_function=_softmax_top_k)  # the usual one, but only vLLM can call it
