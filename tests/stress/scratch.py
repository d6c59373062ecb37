"""Whether vLLM's memory profiler counts the experts' scratch, and how that grows with the tokens in a step.

    python -m tests.stress.scratch [--tokens N ...] [--output FILE]

For each size an engine starts on two generated layers of Qwen3-30B-A3B's shape, and then takes a step of that
many tokens. Only the profiler's counts for this process are used, so the card need not be idle.
"""

import argparse
import os
import tempfile
from pathlib import Path
from typing import Any

import torch
from vllm.utils.mem_utils import memory_profiling
from vllm.v1.worker.gpu_worker import Worker

from tests.support.compressed import INT8_PER_TOKEN, quantization_config
from tests.support.engine import engine, generate
from tests.support.large_model import QWEN3_30B_A3B, write_qwen3_moe
from tests.support.models import random_tokens
from vllm_w4a8.layers.moe import W4A8MoEMethod

from .records import exit_with, write_record

_PROMPT = 4096
_TOLERANCE = 0.03


class ProfiledWorker(Worker):
    """With a fixed KV cache vLLM makes its profile run but does not measure it. This one does."""

    def determine_available_memory(self) -> int:
        with memory_profiling(self.init_snapshot) as self.memory_profile:
            return super().determine_available_memory()


def measure(model: Path, tokens: int) -> dict[str, Any]:
    """In MiB."""
    with engine(
        model,
        quantization="w4a8_moe",
        worker_cls="tests.stress.scratch.ProfiledWorker",
        hf_overrides={"max_position_embeddings": 2 * _PROMPT},
        max_model_len=2 * _PROMPT,
        max_num_seqs=tokens // _PROMPT,
        max_num_batched_tokens=tokens,
        kv_cache_memory_bytes=(tokens + 2 * _PROMPT) * 4096,
        gpu_memory_utilization=0.03,
    ) as llm:
        worker = llm.llm_engine.model_executor.driver_worker
        profile, modules = worker.memory_profile, worker.get_model().modules()
        layer = next(m for m in modules if isinstance(getattr(m, "quant_method", None), W4A8MoEMethod))
        kept = profile.after_profile.torch_allocated - profile.before_profile.torch_allocated
        torch.cuda.reset_peak_memory_stats()
        idle, calls = torch.cuda.memory_allocated(), layer.quant_method.calls
        generate(llm, [random_tokens(_PROMPT, seed) for seed in range(tokens // _PROMPT)], max_tokens=1)
        sizes = {
            "scratch": layer.quant_method.scratch_bytes(tokens),
            "kept_by_profile_run": kept,
            "profiled": kept + profile.transient_peak_headroom,
            "full_step": kept + torch.cuda.max_memory_allocated() - idle,
        }
        row = {"tokens": tokens, "steps": layer.quant_method.calls - calls}
    row |= {f"{name}_mib": round(size / 2**20, 1) for name, size in sizes.items()}
    print(row, flush=True)
    return row


def is_linear(rows: list[dict[str, Any]], key: str) -> bool:
    first, last = rows[0], rows[-1]
    slope = (last[key] - first[key]) / (last["tokens"] - first["tokens"])
    line = [first[key] + slope * (row["tokens"] - first["tokens"]) for row in rows]
    return all(abs(row[key] - value) <= _TOLERANCE * value for row, value in zip(rows, line, strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tokens", type=int, nargs="+", default=[8192, 24576, 49152, 81920])
    parser.add_argument("--output", type=Path, default=Path("eval/results/scratch.json"))
    arguments = parser.parse_args()
    sizes = sorted(set(arguments.tokens))
    if len(sizes) < 3 or any(size <= 0 or size % _PROMPT for size in sizes):
        parser.error(f"--tokens needs three or more multiples of {_PROMPT}")
    if not torch.cuda.is_available():
        parser.error("this needs a GPU")
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    with tempfile.TemporaryDirectory() as folder:
        quantization = quantization_config(inputs=INT8_PER_TOKEN, ignore=["re:.*mlp.gate$"])
        model = write_qwen3_moe(folder, QWEN3_30B_A3B, quantization)
        rows = [measure(model, size) for size in sizes]
    checks = {
        "the profile run holds the scratch": all(
            r["kept_by_profile_run_mib"] >= r["scratch_mib"] for r in rows
        ),
        "a full step stays within the profile": all(
            r["steps"] == 1 and r["full_step_mib"] <= (1 + _TOLERANCE) * r["profiled_mib"] for r in rows
        ),
        "memory is linear in tokens": all(is_linear(rows, key) for key in ("scratch_mib", "profiled_mib")),
    }
    write_record(
        arguments.output, "tests.stress.scratch", checks, card=torch.cuda.get_device_name(), rows=rows
    )
    exit_with(checks)


if __name__ == "__main__":
    main()
