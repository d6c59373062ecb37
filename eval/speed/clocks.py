"""Two ways to time a call that waits for its own result."""

import math
import time
from collections.abc import Callable, Iterable

import torch


def wall_seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def busy_seconds(call: Callable[[], object]) -> float:
    """The time in which the GPU runs anything."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        call()
    events = profile.profiler.kineto_results.events()  # `profile.events()` would build a tree of them
    spans = [(e.start_ns(), e.end_ns()) for e in events if e.device_type() == torch.autograd.DeviceType.CUDA]
    if not spans:
        raise RuntimeError("the profiler saw no kernel")
    return covered(spans) / 1e9


def covered(spans: Iterable[tuple[float, float]]) -> float:
    """The length of their union: kernels overlap."""
    total, reached = 0.0, -math.inf
    for start, end in sorted(spans):
        total += max(end - max(start, reached), 0)
        reached = max(reached, end)
    return total
