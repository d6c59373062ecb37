"""The engine with the flag on, and ways to look inside it."""

import io
import logging
from collections import Counter
from contextlib import contextmanager

import torch

from tests.support.engine import engine

# Without a GPU, float32 keeps the engine's own rounding out of comparisons.
DTYPE = "bfloat16" if torch.cuda.is_available() else "float32"


def w4a8_engine(model, options=None, **arguments):
    arguments = dict(dtype=DTYPE) | arguments
    return engine(model, quantization="w4a8_moe", additional_config={"w4a8_moe": options or {}}, **arguments)


def model_of(llm):
    """The model of an engine that runs in this process."""
    return llm.llm_engine.model_executor.driver_worker.get_model()


def distance(logprobs, expected) -> float:
    """The mean absolute difference at the median position. A near tie in routing moves only a few."""
    return (logprobs - expected).abs().mean(-1).median().item()


@contextmanager
def counted_quantizations():
    """Count, as they run, the fused norms, those that wrote 16-bit values, and separate quantizations."""
    counts = Counter()
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, record_shapes=True) as profile:
        yield counts
    for event in profile.events():
        if event.name == "w4a8::quantize_rows":
            norm_weight_shape, keep_normed = event.input_shapes[2], event.concrete_inputs[7]
            counts["fused" if norm_weight_shape else "separate"] += 1
            counts["kept"] += keep_normed


@contextmanager
def plugin_log():
    """What the plugin logs meanwhile, in a `StringIO`."""
    handler, logger = logging.StreamHandler(io.StringIO()), logging.getLogger("vllm.w4a8_moe")
    logger.addHandler(handler)
    try:
        yield handler.stream
    finally:
        logger.removeHandler(handler)
