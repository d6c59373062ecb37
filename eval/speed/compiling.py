"""What compiling our kernels adds to a start: a model's first calls, with an empty cache and a full one."""

import argparse
import json
import multiprocessing
import os
import tempfile
import time
from pathlib import Path

import torch

from vllm_w4a8.kernels import ops, reference
from vllm_w4a8.kernels.moe import MoECall, RouterLogits
from vllm_w4a8.kernels.quant_types import INT8, QuantType
from vllm_w4a8.kernels.weights import Int4Weight, KernelWeight

from .plan import Row
from .shapes import MOE_SHAPES, Experts

# The experts, and the outputs and inputs of 4-bit linears.
_MODELS: dict[str, tuple[Experts, list[tuple[int, int]]]] = {
    "tuned experts": (MOE_SHAPES["qwen3-30b"], []),
    "untuned experts and linears": (Experts(2560, 640, 96, 6), [(3840, 2560), (2560, 3072)]),
}


def _weight(*shape: int, kernels: str, gated: bool = False) -> KernelWeight:
    codes = torch.randint(256, (*shape[:-1], shape[-1] // 2), dtype=torch.uint8, device="cuda")
    scales = torch.ones(*shape[:-1], shape[-1] // 128, device="cuda")
    return ops.prepare(
        Int4Weight(codes, scales, None, 128, shape[-1]), QuantType(INT8), backend=kernels, gated=gated
    )


def _first_calls(model: str, kernels: str, cache: str) -> float:
    os.environ["TRITON_CACHE_DIR"] = cache
    (hidden, width, count, top_k), shapes = _MODELS[model]
    gate_up = _weight(count, 2 * width, hidden, kernels=kernels, gated=True)
    down = _weight(count, hidden, width, kernels=kernels)
    linears = [_weight(*shape, kernels=kernels) for shape in shapes]
    x = torch.randn(8192, hidden, dtype=torch.bfloat16, device="cuda")
    logits = RouterLogits(x[:, :count], top_k, True)
    routing = logits if ops.fuses_top_k(gate_up.format, count, top_k) else reference.top_k(logits)
    torch.cuda.synchronize()
    start = time.perf_counter()
    ops.rms_norm_quant(x, None, x[0], 1e-6, False, torch.int8)
    q, scale, *_ = ops.rms_norm_route(x, x, x[0], 1e-6, False, torch.int8, router=x[:count])
    ops.moe(MoECall(x=q, x_scale=scale, gate_up=gate_up, down=down, routing=routing, out=torch.empty_like(x)))
    for weight in linears:
        ops.linear(*ops.quantize(x.new_zeros(len(x), weight.format.k), torch.int8), weight, None, x.dtype)
    torch.cuda.synchronize()
    return round(time.perf_counter() - start, 1)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m eval.speed.compiling", description=__doc__)
    parser.add_argument("--output", type=Path, required=True)
    output = parser.parse_args().output
    cases = [(model, kernels) for model in _MODELS for kernels in ("auto", "triton")]
    with tempfile.TemporaryDirectory() as folder:
        jobs, seconds = [(*case, f"{folder}/{i}") for i, case in enumerate(cases)], []
        for _ in "cold", "warm":
            with multiprocessing.get_context("spawn").Pool(len(jobs), maxtasksperchild=1) as pool:
                seconds.append(pool.starmap(_first_calls, jobs, 1))
    rows: list[Row] = [
        {"model": model, "kernels": kernels, "cold_seconds": cold, "warm_seconds": warm}
        for (model, kernels), cold, warm in zip(cases, *seconds, strict=True)
    ]
    record = {"card": torch.cuda.get_device_name(), "cores": os.cpu_count(), "rows": rows}
    output.write_text(json.dumps(record, indent=1) + "\n")
    print(*rows, sep="\n")


if __name__ == "__main__":
    main()
