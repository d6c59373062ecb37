"""Runs a quantizer's `main`, and notes the time and the peak GPU memory as it reaches each decoder layer.

    echo '["ARGUMENT", ...]' | PYTHON eval/quantizer/stopwatch.py MARKS.json MODULE [MODULE_TO_PRELOAD ...]

It prints one line when it has imported the modules, and then waits for the arguments of the first one.
Both tools are timed by this one hook, on the first call of each layer's attention. The last mark is the end.
"""

import importlib
import json
import os
import sys
import time
from pathlib import Path

import torch


def main() -> None:
    with os.fdopen(os.dup(sys.stdout.fileno()), "w") as caller:
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
        output, (tool, *_) = Path(sys.argv[1]), map(importlib.import_module, sys.argv[2:])
        print("ready", file=caller)
    arguments = json.loads(input())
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
    tool.main(arguments)
    mark()
    output.write_text(json.dumps(marks))


if __name__ == "__main__":
    main()
