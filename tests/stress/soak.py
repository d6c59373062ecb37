"""Soaks `vllm serve --quantization w4a8_moe` on loopback, with two generated layers of Qwen3-30B-A3B's shape.

    python -m tests.stress.soak [--seconds 180] [--clients 256] [--options JSON] [--tiny] [--output FILE]

Afterwards it plants compilations and a NaN in the server, to show that it would have seen them. The server's
log goes beside the output. See docs/testing.md.
"""

import argparse
import asyncio
import json
import os
import signal
import tempfile
import time
import urllib.request
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import pynvml

from tests.support.compressed import INT8_PER_TOKEN, quantization_config
from tests.support.large_model import QWEN3_30B_A3B, VOCAB_SIZE, write_qwen3_moe
from tests.support.server import Server

from .records import exit_with, write_record
from .soak_clients import Clients, checked_logprobs

_TINY = QWEN3_30B_A3B | dict(hidden_size=256, moe_intermediate_size=128, num_experts=16)
_TINY |= dict(num_attention_heads=2, num_key_value_heads=1)
_SAMPLES = 36
_FLAT_MIB = 32  # the most that a peak may rise once memory has settled
_COMPILERS = {"triton", "nvrtc", "inductor"}


def start_server(work: Path, log: Path, options: dict[str, Any], tiny: bool) -> Server:
    """Its caches are its own and start empty, so whatever it compiles leaves a file there."""
    quantization = quantization_config(inputs=INT8_PER_TOKEN, ignore=["re:.*mlp.gate$"])
    model = write_qwen3_moe(work / "model", _TINY if tiny else QWEN3_30B_A3B, quantization)
    for name in ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"):
        os.environ[name] = str(work / "cache" / name)
    os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="1", VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1")
    arguments = f"""
        --quantization w4a8_moe --skip-tokenizer-init --max-model-len 8192 --max-num-seqs 256
        --max-num-batched-tokens {512 if tiny else 8192} --kv-cache-memory-bytes {2 ** (26 if tiny else 29)}
        --gpu-memory-utilization 0.03 --disable-uvicorn-access-log
        --worker-extension-cls tests.stress.soak_probe.Probe
    """.split()
    arguments += ["--hf-overrides", json.dumps({"max_position_embeddings": 8192})]
    arguments += ["--additional-config", json.dumps({"w4a8_moe": options})]
    return Server(model, arguments, log, work / "cache", patience=600)


def ask(server: Server, method: str) -> Any:
    return server.post("/collective_rpc", method=f"soak_{method}")["results"][0]


def memory(server: Server) -> dict[str, int]:
    """In MiB, of the server's own processes. The driver's figure is 0 where NVML cannot name them."""
    first = psutil.Process(server.process.pid)
    processes = {process.pid: process for process in (first, *first.children(recursive=True))}
    host = driver = 0
    for process in processes.values():
        with suppress(psutil.NoSuchProcess):
            host += process.memory_info().rss
    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        for index in range(pynvml.nvmlDeviceGetCount()):
            users = pynvml.nvmlDeviceGetComputeRunningProcesses(pynvml.nvmlDeviceGetHandleByIndex(index))
            driver += sum(user.usedGpuMemory or 0 for user in users if user.pid in processes)
    sizes = {"host": host, "gpu_by_driver": driver, "gpu_by_torch": ask(server, "gpu")["reserved"]}
    return {name: size // 2**20 for name, size in sizes.items()}


def growth(series: list[int], settling: float) -> int:
    """Of the peak, after this share of the run."""
    first = max(int(len(series) * settling), 1)
    return max(series[first:]) - max(series[:first])


def metrics(server: Server) -> dict[str, float]:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"{server.url}/metrics", timeout=30) as response:
        lines = response.read().decode().splitlines()
    names = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc", "num_preemptions_total")
    return {
        n: sum(float(line.split()[-1]) for line in lines if line.startswith(f"vllm:{n}{{")) for n in names
    }


def lone_answer(server: Server, salt: str) -> list[float]:
    """A new `salt` keeps the prompt out of the prefix cache."""
    request = dict(prompt=list(range(3, 80)), max_tokens=8, temperature=0, ignore_eos=True, cache_salt=salt)
    request |= dict(logprobs=1, return_tokens_as_token_ids=True)
    return checked_logprobs(server.post("/v1/completions", **request))


async def under_load(server: Server, clients: Clients, count: int, seconds: float) -> list[dict[str, int]]:
    """Run the clients, and sample the server's memory meanwhile. Ctrl-C ends the load, but not the checks."""
    load, start, samples = asyncio.create_task(clients.run(count, seconds)), time.monotonic(), []
    asyncio.get_running_loop().add_signal_handler(signal.SIGINT, setattr, clients, "end", 0)
    for index in range(1, _SAMPLES + 1):
        await asyncio.wait([load], timeout=start + seconds * index / _SAMPLES - time.monotonic())
        samples.append(await asyncio.to_thread(memory, server))
        if load.done():
            break
    await load
    return samples


def soak(server: Server, cache: Path, arguments: argparse.Namespace) -> dict[str, bool]:
    summary = ask(server, "watch")
    print(f"up in {server.start_up_seconds:.0f} s\n{summary}", flush=True)
    before = lone_answer(server, "before")
    first, files = ask(server, "compilations"), set(cache.rglob("*"))
    clients = Clients(server.url, VOCAB_SIZE, *((64, 8) if arguments.tiny else (6000, 512)))
    start = time.monotonic()
    try:
        samples = asyncio.run(under_load(server, clients, arguments.clients, arguments.seconds))
    finally:
        print(dict(clients.counts), clients.errors.most_common(5), flush=True)
    seconds = time.monotonic() - start
    after = lone_answer(server, "after")
    time.sleep(1)  # the metrics follow the answer
    idle = metrics(server)
    series = {name: [sample[name] for sample in samples] for name in samples[0]}
    compiled, new_files = ask(server, "compilations"), set(cache.rglob("*")) - files
    preemptions, counts = idle.pop("num_preemptions_total"), clients.counts
    grown = {name: growth(values, arguments.settling) for name, values in series.items()}
    checks = {
        "it ran its time": seconds >= arguments.seconds,
        "no failure": not counts["failed"] and counts["completed"] > 0,
        "no NaN": not counts["not_finite"],
        "cancelled requests leave nothing behind": counts["cancelled"] > 0 and not any(idle.values()),
        "a request gets the same answer before and after": before == after,
        # vllm.v1 holds vLLM's sampling and bookkeeping, some of which it compiles on first use.
        "the plugin and the model compile nothing": all(" vllm.v1." in event for event in first + compiled),
        "nothing at all compiles under load": not compiled and not new_files,
        "flat memory": max(grown.values()) <= _FLAT_MIB,
    }
    fields = {
        "card": ask(server, "gpu")["card"],
        "summary": summary,
        "start_up_seconds": round(server.start_up_seconds),
        "seconds": round(seconds),
        "requests": dict(counts) | {"preempted": int(preemptions)},
        "errors": clients.errors.most_common(10),
        "when_idle": idle,
        "compiled_by_first_request": Counter(first),
        "compiled_under_load": Counter(compiled),
        "new_cache_files": sorted({path.name for path in new_files if path.is_file()}),
        "growth_mib": grown,
        **{f"{name}_mib": values for name, values in series.items()},
    }
    write_record(
        arguments.output, "tests.stress.soak", checks, **fields
    )  # in case what follows ends the server

    files = set(cache.rglob("*"))
    ask(server, "plant_compilations")
    seen = {event.split()[0] for event in ask(server, "compilations")}
    checks["planted compilations are seen"] = seen == _COMPILERS and bool(set(cache.rglob("*")) - files)
    write_record(arguments.output, "tests.stress.soak", checks, **fields)
    ask(server, "plant_nan")
    witness = Clients(server.url, VOCAB_SIZE, 64, 1)  # one token: none that is drawn from NaN is fed back
    asyncio.run(witness.run(4, 1))
    checks["a planted NaN is seen"] = witness.counts["not_finite"] > 0
    fields["after_planting"] = {"compilers": sorted(seen), "errors": witness.errors.most_common(3)}
    write_record(arguments.output, "tests.stress.soak", checks, **fields)
    return checks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seconds", type=float, default=180)
    parser.add_argument(
        "--settling", type=float, default=1 / 3, help="the share of the time in which memory may still grow"
    )
    parser.add_argument("--clients", type=int, default=256)
    parser.add_argument("--options", type=json.loads, default={}, help="the plugin's, as JSON")
    parser.add_argument("--tiny", action="store_true", help="a small model and short requests, for CPU mode")
    parser.add_argument("--output", type=Path, default=Path("eval/results/soak.json"))
    arguments = parser.parse_args()
    if not 0 < arguments.settling < 1:
        parser.error("--settling must be between 0 and 1")
    arguments.output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        work, log = Path(folder), arguments.output.with_suffix(".log")
        server = start_server(work, log, arguments.options, arguments.tiny)
        try:
            checks = soak(server, work / "cache", arguments)
        finally:
            server.stop()
    exit_with(checks)


if __name__ == "__main__":
    main()
