"""`vllm serve` as a process of its own, on loopback."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

_ROOT = Path(__file__).parents[2]
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Server:
    """Starts at once, so that several can start side by side. Requests wait until it is up."""

    def __init__(self, model, arguments, log: Path, cache: Path, patience: float):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        self.url, self.log, self.patience = f"http://127.0.0.1:{port}", log, patience
        command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", str(model)]
        command += ["--worker-extension-cls", f"{__name__}.Inspector", *arguments]  # which may name another
        command += ["--host", "127.0.0.1", "--port", str(port)]
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(_ROOT)])),
            "PYTHONUNBUFFERED": "1",
            "OMP_NUM_THREADS": "1",
            "VLLM_CACHE_ROOT": str(cache),
            "VLLM_SERVER_DEV_MODE": "1",  # for /collective_rpc
        }
        del environment["VLLM_ENABLE_V1_MULTIPROCESSING"]
        with log.open("w") as output:
            self.process = subprocess.Popen(
                command, env=environment, stdout=output, stderr=subprocess.STDOUT, start_new_session=True
            )
        self.started, self.start_up_seconds = time.monotonic(), None

    def wait_until_up(self):
        while self.start_up_seconds is None:
            with suppress(OSError), _DIRECT.open(f"{self.url}/health", timeout=5):
                self.start_up_seconds = time.monotonic() - self.started
                return
            if self.process.poll() is not None:
                raise self._failure(f"exited with status {self.process.returncode}")
            if time.monotonic() - self.started > self.patience:
                raise self._failure(f"is not up after {self.patience} s")
            time.sleep(0.5)

    def open(self, path, rank=None, **body):
        """The response to a POST, or without a body, to a GET. `rank` picks a data-parallel engine."""
        self.wait_until_up()
        data, headers = json.dumps(body).encode() if body else None, {"Content-Type": "application/json"}
        headers |= {} if rank is None else {"X-data-parallel-rank": str(rank)}
        return _DIRECT.open(urllib.request.Request(self.url + path, data, headers), timeout=90)

    def status(self, path, **body):
        try:
            with self.open(path, **body) as response:
                return response.status
        except urllib.error.HTTPError as error:
            return error.code

    def post(self, path, **body):
        try:
            with self.open(path, **body) as response:
                return json.load(response)
        except urllib.error.HTTPError as error:
            raise self._failure(f"answered {path} with {error.code}: {error.read().decode()}") from None
        except OSError as error:
            raise self._failure(f"did not answer {path}: {error}") from None

    def inspect(self):
        return self.post("/collective_rpc", method="inspect_w4a8")["results"][0]

    def stop(self):
        """End the server and its engine, which share a process group."""
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def _failure(self, what):
        lines = self.log.read_text(errors="replace").splitlines()
        # The engine's error is the cause; the server's own traceback only follows it.
        lines = [line for line in lines if " ERROR " in line] or lines
        return RuntimeError(f"the server {what}. From {self.log}:\n" + "\n".join(lines[-30:]))


class Inspector:
    """Mixed into the server's worker."""

    def inspect_w4a8(self):
        import torch
        from vllm.compilation.counter import compilation_counter

        from vllm_w4a8.kernels.runtime import launch_cache
        from vllm_w4a8.report import report

        return asdict(report(self.get_model())) | {
            "inductor_graphs": compilation_counter.num_inductor_compiles,
            "cuda_graphs": compilation_counter.num_cudagraph_captured,
            "repeated_calls": launch_cache.calls["replayed"],
            "peak_gpu_bytes": torch.cuda.max_memory_reserved() if torch.cuda.is_initialized() else 0,
        }
