"""Runs jobs in processes of their own: they compile side by side, and then take turns on an idle card.

A job's module has a class `Benchmark(job)` with these stages:
`warm()` fills the compilers' caches and keeps little GPU memory, so all jobs do it at once;
`prepare()` builds and checks what will be timed, at once for as many jobs as fit in memory;
`sample()` runs `job.rounds` times, in turns with those jobs, so that a host's slow spell falls on them all;
`measure()` yields rows. In the last two, every other job waits.
"""

import contextlib
import dataclasses
import importlib
import multiprocessing
import os
import signal
import tempfile
import time
import traceback
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection, wait
from pathlib import Path

from .plan import Job, Row

_TURN_SECONDS = 90
_WAITING_GIB = 0.8  # a CUDA context and its loaded code
_DONE = "done"

Record = Callable[[Job, Row], None]


def describe_error(error: Exception) -> str:
    """Log the traceback, and return one line for the data file."""
    traceback.print_exception(error)
    return " ".join(f"{type(error).__name__}: {error}".split())[:500]


def _work(job: Job, log: Path, parent: Connection) -> None:
    os.setpgid(0, 0)  # so that its compilers end with it
    with log.open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_NO_USAGE_STATS="1")
    os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # a waiting job's threads must not spin
    # Inductor would give each engine its own, and each would spend most of a minute on vLLM's sampler.
    os.environ.setdefault("TRITON_CACHE_DIR", str(Path.home() / ".triton" / "cache"))
    os.environ.update(job.environment)
    try:
        benchmark = importlib.import_module(f"{__package__}.{job.module}").Benchmark(job)
        while True:
            for row in getattr(benchmark, parent.recv())() or ():
                parent.send(row)
            parent.send(_DONE)
    except Exception as error:
        parent.send(describe_error(error))


class _Worker:
    def __init__(self, job: Job, logs: Path) -> None:
        spawn = multiprocessing.get_context("spawn")
        self.folder = tempfile.TemporaryDirectory()
        job = dataclasses.replace(job, folder=Path(self.folder.name))
        self.job, self.alive = job, True
        self.pipe, far_end = spawn.Pipe()
        self.process = spawn.Process(target=_work, args=(job, logs / f"{job}.log", far_end))
        self.process.start()
        far_end.close()

    def receive(self) -> Row | str:
        try:
            message: Row | str = self.pipe.recv()
        except (EOFError, OSError):
            self.process.join(10)
            return f"its process ended with status {self.process.exitcode}"
        return message

    def stop(self) -> None:
        if self.alive and self.process.pid is not None:
            self.alive = False
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.kill()
            self.process.join()
            self.folder.cleanup()


def _stage(name: str, workers: Sequence[_Worker], seconds: float, record: Record) -> None:
    """Run one stage in each live worker. One that fails or is late is recorded and stopped."""
    start = time.monotonic()
    busy = {worker.pipe: worker for worker in workers if worker.alive}
    for pipe in busy:
        with contextlib.suppress(OSError):  # it has died; reading will say so
            pipe.send(name)
    while busy:
        ready = wait(list(busy), max(0, start + seconds - time.monotonic()))
        for worker in [w for pipe, w in busy.items() if pipe in ready or not ready]:
            message = worker.receive() if ready else f"late: not done after {seconds:g} s"
            if isinstance(message, dict):
                record(worker.job, message)
                continue
            del busy[worker.pipe]
            print(f"{worker.job}: {name}, {time.monotonic() - start:.0f} s: {message}", flush=True)
            if message != _DONE:
                record(worker.job, {"failure": f"{name}: {message}"})
                worker.stop()


def next_group(needs: Sequence[float], gib: float) -> list[int]:
    """The places of the jobs that fit in memory together while the others wait. The first always goes."""
    free, group = gib - _WAITING_GIB * len(needs), []
    for place, need in enumerate(needs):
        if place == 0 or need - _WAITING_GIB <= free:
            group.append(place)
            free -= need - _WAITING_GIB
    return group


def run(jobs: Sequence[Job], logs: Path, gib: float, patience: float, record: Record) -> None:
    logs.mkdir(parents=True, exist_ok=True)
    workers: list[_Worker] = []
    try:
        workers.extend(_Worker(job, logs) for job in jobs)
        _stage("warm", workers, patience, record)
        while waiting := [worker for worker in workers if worker.alive]:
            group = [waiting[place] for place in next_group([worker.job.gib for worker in waiting], gib)]
            _stage("prepare", group, patience, record)
            for turn in range(max(worker.job.rounds for worker in group)):
                for worker in group:
                    if turn < worker.job.rounds:
                        _stage("sample", [worker], _TURN_SECONDS, record)
            for worker in group:
                _stage("measure", [worker], _TURN_SECONDS, record)
            for worker in group:  # not sooner: freeing a process's memory would disturb the next one's turn
                worker.stop()
    finally:
        for worker in workers:
            worker.stop()
