"""Runs every kernel under NVIDIA's compute-sanitizer. It needs a Hopper GPU to reach them all.

    python -m tests.stress.sanitize [--kernels ampere ...] [--tools memcheck ...] [--output FILE]

Each case of `sanitize_cases.py` first runs plainly, which compiles it. Under each tool it must then give the
same bits and no finding. The routing, the decode kernels and the GEMV count as `ampere`, and the norms as
`triton`. `W4A8_CAPABILITY` holds here too. The logs go into a folder beside the output. See docs/testing.md.
"""

import argparse
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from vllm_w4a8.kernels import backends
from vllm_w4a8.kernels.runtime.device import acting_capability, real_capability

from .records import exit_with, write_record

_KERNELS = Path(__file__).parents[2] / "kernels"
ALL_BUILT = "all.built"  # a file, which says that no case is still to come
_BUILDERS = 10  # processes for each 16 cores
_TOOLS = {  # its processes for each 16 cores, and its options
    "racecheck": (6, "--racecheck-num-workers 2"),
    # Libraries probe the driver with calls that fail. One of ours that fails raises, and so fails its case.
    "memcheck": (3, "--padding 1024 --destroy-on-device-error kernel --report-api-errors no"),
    "synccheck": (3, "--num-cuda-barriers 256"),  # two for each stage, in every block of a cluster
    "initcheck": (3, ""),
}


@dataclass(frozen=True)
class Run:
    log: str
    status: int | None  # None: out of time

    def cases(self) -> dict[str, dict[str, Any]]:
        return {(row := json.loads(line))["case"]: row for line in re.findall(r'\{"case".*\}', self.log)}

    def findings(self) -> Counter[str]:
        """The first line of each report, and where in which kernel, without numbers."""
        reports = re.findall(r"^=+ (\S.*)(?:\n=+ +(?:at|and) (.*))?", self.log, re.MULTILINE)
        lines = (re.sub(r"\+?0x\w+|\[\d+ hazards\]|\(\d+,\d+,\d+\)", "", " at ".join(r)) for r in reports)
        return Counter(line for line in lines if not re.match(r"COMPUTE-SANITIZER|\w+ SUMMARY", line))

    def ending(self) -> str:
        if self.status is None:
            return "out of time in " + "".join(re.findall(r'\{"starting": (".*")\}', self.log)[-1:])
        return "; ".join(re.findall(r"\w+ SUMMARY.*", self.log)[:1]) or f"status {self.status}"


def kernel_names(chosen: list[str]) -> set[str]:
    """Of these back ends: the CUDA entry points and the launched Triton functions, as the source has them."""
    names = {"gemm"} if "hopper" in chosen else set()
    for path in _KERNELS.rglob("*.cu") if "ampere" in chosen else ():
        names.update(re.findall(r"__global__.*?void (\w+)\(", path.read_text(), re.DOTALL))
    for path in _KERNELS.rglob("*.py") if "triton" in chosen else ():
        functions = re.findall(r"@triton\.jit.*\ndef (\w+)", source := path.read_text())
        launched = re.findall(r"\n +(\w+)\[", source) + re.findall(r"launch\(\s*(\w+),", source)
        names.update(set(functions) & set(launched))
    return names


def run(prefix: list[str], arguments: list[Any], log: Path, deadline: float) -> Run:
    command = [*prefix, sys.executable, "-m", "tests.stress.sanitize_worker", *map(str, arguments)]
    settings = {"OMP_NUM_THREADS": "1"} | ({"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"} if prefix else {})
    with log.open("w") as output:
        process = subprocess.Popen(
            command, env=os.environ | settings, stdout=output, stderr=output, start_new_session=True
        )
    try:
        status = process.wait(deadline - time.monotonic())
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        status = None
    return Run(log.read_text(errors="replace"), status)


def summarize(runs: list[Run], digests: dict[str, str]) -> dict[str, Any]:
    cases = {name: row for run in runs for name, row in run.cases().items()}
    return {
        "cases_with_the_same_bits": sum(cases.get(n, {}).get("digest") == d for n, d in digests.items()),
        "other_bits": [name for name, row in cases.items() if row.get("digest") != digests.get(name)],
        "seconds_in_cases": round(sum(row["seconds"] for row in cases.values())),
        "endings": [run.ending() for run in runs],
        "findings": dict(sum((run.findings() for run in runs), Counter()).most_common(20)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tools", nargs="+", choices=_TOOLS, default=list(_TOOLS))
    parser.add_argument("--kernels", nargs="+", choices=backends.ON_GPU, help="default: all that run here")
    parser.add_argument("--cores", type=int, default=min(len(os.sched_getaffinity(0)), 16))
    parser.add_argument("--seconds", type=float, default=1800, help="what has not run by then fails")
    parser.add_argument("--output", type=Path, default=Path("eval/results/sanitizer.json"))
    arguments = parser.parse_args()
    if not (sanitizer := shutil.which("compute-sanitizer")):
        parser.error("compute-sanitizer is not on the PATH; it comes with the CUDA toolkit")
    capability = acting_capability(
        real_capability(torch.device("cuda" if torch.cuda.is_available() else "cpu"))
    )
    possible = [
        each.name for each in (backends.TRITON, backends.HOPPER, backends.AMPERE) if each.runs_on(capability)
    ]
    if not set(chosen := arguments.kernels or possible) <= set(possible):
        parser.error(f"this card runs only {', '.join(possible)}")
    logs, start = arguments.output.with_suffix(""), time.monotonic()
    logs.mkdir(parents=True, exist_ok=True)

    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(3 * arguments.cores + 5) as pool:

        def launch(step: str, tool: str | None, share: int) -> Any:
            options = ["--tool", tool, "--show-backtrace", "device", "--error-exitcode", "1"]
            prefix = [sanitizer, *options, *_TOOLS[tool][1].split()] if tool else []

            def one(part: int) -> Run:
                log = logs / f"{step}-{part}.log"
                return run(prefix, [step, folder, *chosen], log, start + arguments.seconds)

            return pool.map(one, range(max(1, round(share * arguments.cores / 16))))

        building = launch("build", None, _BUILDERS)
        started = {tool: launch(tool, tool, _TOOLS[tool][0]) for tool in arguments.tools}
        planting = launch("overrun", "memcheck", 0)
        builds = list(building)
        Path(folder, ALL_BUILT).touch()
        built = {name: row for build in builds for name, row in build.cases().items()}
        print(f"{len(built)} cases built in {time.monotonic() - start:.0f} s", flush=True)
        runs, (planted,) = {tool: list(results) for tool, results in started.items()}, planting

    digests = {name: row["digest"] for name, row in built.items() if "digest" in row}
    errors = {name: row["error"] for name, row in built.items() if "error" in row}
    launches = Counter(kernel for row in built.values() for kernel in row.get("kernels", ()))
    kernels = {name: launches[name] for name in sorted(kernel_names(chosen))}
    tools = [{"tool": tool} | summarize(runs[tool], digests) for tool in runs]
    checks = {
        "every case runs": not errors and all(build.status == 0 for build in builds),
        "every kernel is launched": all(kernels.values()),
        "memcheck sees a planted overrun": any("Invalid __global__ write" in f for f in planted.findings()),
    }
    for row in tools:
        clean = not row["findings"] and all(run.status == 0 for run in runs[row["tool"]])
        checks[f"{row['tool']} finds nothing"] = clean and row["cases_with_the_same_bits"] == len(digests)
    version = subprocess.run([sanitizer, "--version"], capture_output=True, text=True).stdout
    fields = dict(sanitizer=version.strip().splitlines()[-1], capability=capability, back_ends=chosen)
    fields |= dict(cases=len(digests), cases_by_kernel=kernels)
    write_record(arguments.output, "tests.stress.sanitize", checks, **fields, errors=errors, tools=tools)
    print(arguments.output.read_text(), f"{time.monotonic() - start:.0f} s")
    exit_with(checks)


if __name__ == "__main__":
    main()
