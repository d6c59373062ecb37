"""Captures calls in a CUDA graph, checks what a replay writes, and times replays."""

import gc
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from vllm_w4a8 import cpu

from .plan import Job, Row
from .processes import describe_error

ON_GPU = not cpu.enabled()
DEVICE = "cuda" if ON_GPU else "cpu"
CALLS = 8
# Of the worst row. The largest in results/speed is 0.102, with FP8; a misplaced weight or token costs 1.
TOLERANCE = 0.13
_DISCARDED, _LEAST, _MOST = 2, 3, 10  # replays
_ENOUGH_MICROSECONDS = 30_000


def microseconds(run: Callable[[], object]) -> float:
    """The median time of `run`, by the GPU's clock if there is one."""
    times: list[float] = []
    for turn in range(_DISCARDED + _MOST):
        if turn >= _DISCARDED + _LEAST and sum(times[_DISCARDED:]) > _ENOUGH_MICROSECONDS:
            break
        if ON_GPU:
            start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            start.record()
            run()
            stop.record()
            stop.synchronize()
            times.append(start.elapsed_time(stop) * 1e3)
        else:
            started = time.perf_counter()
            run()
            times.append((time.perf_counter() - started) * 1e6)
    return statistics.median(times[_DISCARDED:])


def worst_row_error(output: Tensor, expected: Tensor) -> float:
    if output.shape != expected.shape:
        raise ValueError(f"the output has shape {tuple(output.shape)}, not {tuple(expected.shape)}")
    blocks = zip(output.split(1024), expected.split(1024), strict=True)
    errors = [(got.float() - wanted).norm(dim=-1) / wanted.float().norm(dim=-1) for got, wanted in blocks]
    return float(torch.cat(errors).max())


def verdict(error: float, tolerance: float) -> Row:
    if error <= tolerance:  # NaN fails this
        return {"error": round(error, 4)}
    return {"failure": f"wrong output: error {error:.3g}, above {tolerance}"}


def release_memory() -> None:
    gc.collect()
    if ON_GPU:
        torch.cuda.empty_cache()


@dataclass
class Case:
    row: Row
    calls: Callable[[], Any]  # makes `count` calls; returns what `error` reads
    error: Callable[[Any], float] | None  # None while only warming
    count: int = CALLS
    restore: Callable[[], None] = lambda: None  # undoes what the calls do to their inputs


class GraphBenchmark:
    """A suite of short calls. A shape or a case that fails does not lose the others."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.ready: list[tuple[Case, Callable[[], object]]] = []

    def cases(self, shape: str, checked: bool) -> list[Case]:
        """Unless `checked`, they need only run each kernel once."""
        raise NotImplementedError

    def forget(self) -> None:
        """Free what warming one shape took."""
        release_memory()

    @torch.inference_mode()
    def warm(self) -> None:
        # Jobs start at different shapes, so that their largest do not all meet in memory.
        first = sum(self.job.backend.encode()) % len(self.job.shapes)
        for shape in self.job.shapes[first:] + self.job.shapes[:first]:
            try:
                self._warm_shape(shape)
            except Exception as error:  # `prepare` tries again with more memory, and records a failure
                describe_error(error)
            self.forget()

    def _warm_shape(self, shape: str) -> None:
        for case in self.cases(shape, checked=False):
            case.calls()

    @torch.inference_mode()
    def prepare(self) -> Iterator[Row]:
        # All run before any is captured: a workspace that grew later would leave graphs with freed memory.
        working = []
        for shape in self.job.shapes:
            try:
                cases = self.cases(shape, checked=True)
            except Exception as error:
                yield {"shape": shape, "failure": describe_error(error)}
                continue
            for case in cases:
                try:
                    case.calls()
                    working.append(case)
                except Exception as error:
                    yield case.row | {"failure": describe_error(error)}
        pool = torch.cuda.graph_pool_handle() if ON_GPU else None
        for case in working:
            try:
                self.ready.append((case, _capture_and_check(case, pool)))
            except Exception as error:
                yield case.row | {"failure": describe_error(error)}
        release_memory()

    @torch.inference_mode()
    def measure(self) -> Iterator[Row]:
        for case, replay in self.ready:
            yield case.row | {"microseconds": round(microseconds(replay) / case.count, 2)}


def _capture_and_check(case: Case, pool: Any) -> Callable[[], object]:
    assert case.error is not None
    case.restore()
    replay: Callable[[], object] = case.calls
    if ON_GPU:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=pool):
            output = case.calls()
        replay = graph.replay
        replay()
    else:
        output = case.calls()
    case.row |= verdict(case.error(output), TOLERANCE)
    case.error = None  # it holds the reference's output
    return replay
