"""Runs a quantizer's `main`, and notes the time and the peak GPU memory as it reaches each decoder layer.

    PYTHON eval/quantizer/stopwatch.py MARKS.json MODULE [ARGUMENT ...]

Both tools are timed by this one hook, on the first call of each layer's attention. The last mark is the end.
"""

import importlib
import json
import sys
import time
from pathlib import Path

import torch


def main() -> None:
    output, tool = Path(sys.argv[1]), importlib.import_module(sys.argv[2])
    marks: list[dict[str, float]] = []
    start = time.perf_counter()

    def mark() -> None:
        peak = 0
        if torch.cuda.is_available():
            torch.cuda.synchronize()
            peak = torch.cuda.max_memory_allocated()
        marks.append({"seconds": round(time.perf_counter() - start, 3), "peak_gpu_bytes": peak})
        print(f"\n{tool.__name__}: {marks[-1]}", flush=True)

    def before_forward(module: torch.nn.Module, inputs: object) -> None:
        if getattr(module, "layer_idx", None) == len(marks):
            mark()

    torch.nn.modules.module.register_module_forward_pre_hook(before_forward)
    tool.main(sys.argv[3:])
    mark()
    output.write_text(json.dumps(marks))


if __name__ == "__main__":
    main()
