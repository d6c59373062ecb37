"""One of the processes of `sanitize`.

One process builds a case's tensors and saves the call. A sanitized one only loads and runs it, so nothing but
the plugin's kernels is instrumented, and each tensor is an allocation of its exact size.
"""

import hashlib
import json
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tests.support import kernels as k
from vllm_w4a8.kernels.moe import scratch

from .sanitize import ALL_BUILT
from .sanitize_cases import Call, cases_of, overrun

OVERRUN = "planted overrun"


def _apart(memory: Tensor, *parts: scratch.Part) -> Iterator[Tensor]:
    """In place of `scratch.cut`: an overrun from one part of the scratch into the next then shows."""
    for shape, dtype in parts:
        # The GEMMs look a tile up before they know the count, and then drop the entries beyond it.
        tiles = dtype == torch.int32 and len(shape) == 2
        yield torch.zeros(shape, dtype=dtype).to(k.DEVICE) if tiles else memory.new_empty(shape, dtype=dtype)


def _digest(call: Call) -> str:
    result, digest = call(), hashlib.sha256()
    for tensor in result if isinstance(result, tuple) else (result,):
        if tensor is not None:
            digest.update(tensor.cpu().contiguous().view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()[:12]


def _build(make: Callable[[], Call], path: Path, name: str) -> dict[str, Any]:
    torch.manual_seed(0)
    torch.save(call := make(), path)
    if name == OVERRUN:
        return {}
    activity = torch.profiler.ProfilerActivity.CUDA if k.ON_GPU else torch.profiler.ProfilerActivity.CPU
    with torch.profiler.profile(activities=[activity]) as profile:
        digest = _digest(call)
    return {"digest": digest, "kernels": sorted({e.name for e in profile.events() if e.name.isidentifier()})}


def _claims(mark: Path) -> bool:
    """True for only one of the processes that ask."""
    try:
        mark.touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def main(step: str, folder: Path, names: list[str]) -> None:
    """The step is "build", "overrun" or a tool. Its processes each take the next case that none has taken.

    A line of JSON is printed before each case, and one after.
    """
    scratch.cut, cases = _apart, list(enumerate([(OVERRUN, overrun), *cases_of(names)]))
    if step != "build":
        cases = cases[:1] if step == "overrun" else cases[1:]
    for number, (name, make) in cases:
        if not _claims(folder / f"{number}.{step}"):
            continue
        path, built = folder / f"{number}.pt", folder / f"{number}.built"
        while step != "build" and not built.exists() and not (folder / ALL_BUILT).exists():
            time.sleep(0.05)
        print(json.dumps({"starting": name}), flush=True)
        start = time.monotonic()
        try:
            if step == "build":
                result = _build(make, path, name)
            else:
                result = {"digest": _digest(torch.load(path, weights_only=False))}  # our own file
        except Exception as error:
            traceback.print_exc()
            result = {"error": repr(error)[:300]}
        built.touch()
        print(json.dumps({"case": name, "seconds": round(time.monotonic() - start, 1)} | result), flush=True)
        if "error" in result and k.ON_GPU:
            torch.cuda.synchronize()  # if the context is lost, this leaves the rest to other processes


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), sys.argv[3:])
