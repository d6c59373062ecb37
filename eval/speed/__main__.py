"""Check each back end against a float reference, then time it beside the others.

Writes SUITE.json and logs/ under --out; `python -m eval.speed.plot` draws them. The exit status is 1 if any
point is missing or wrong. Without a GPU, try: W4A8_CPU=1 ... moe --shapes tiny --backends ours-int8,bf16
"""

import argparse
import os
import shlex
import signal
import sys
from pathlib import Path

import torch

from . import processes, results
from .compare import gaps
from .plan import CAPABILITY, ROUNDS, Row, make_jobs
from .shapes import AMPERE_SUITES, SHAPES, TOKENS
from .summary import summary
from .timing import ON_GPU

_SPARE_GIB = 2
_OLDER = "8.0", "8.6", "8.9"


def _names(text: str) -> list[str]:
    return text.split(",")


def counts(text: str) -> list[int]:
    return [int(count) for count in _names(text)]


def _card() -> Row:
    if not ON_GPU:
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        return {"name": "the CPU (reference ops)", "gib": round(memory / 2**30, 1)}
    card = torch.cuda.get_device_properties(0)
    return {
        "name": card.name,
        "gib": round(card.total_memory / 2**30, 1),
        # Two transfers a clock, which is in kHz.
        "datasheet_gb_per_s": round(2 * card.memory_clock_rate * card.memory_bus_width / 8 / 1e6),
    }


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m eval.speed", description=__doc__)
    parser.add_argument(
        "suites", nargs="*", default=list(SHAPES), help=f"of {', '.join(SHAPES)}; default: all"
    )
    parser.add_argument(
        "--out", type=Path, required=True, help="a suite's earlier data file there is replaced"
    )
    parser.add_argument("--backends", type=_names, default=[], metavar="A,B")
    parser.add_argument("--shapes", type=_names, default=[], metavar="A,B")
    parser.add_argument("--tokens", type=counts, default=TOKENS, metavar="1,512")
    parser.add_argument(
        "--patience", type=float, default=900, help="seconds that a back end may take to compile, or to start"
    )
    parser.add_argument(
        "--rounds", type=int, default=ROUNDS, help=f"samples of each engine (default: {ROUNDS})"
    )
    parser.add_argument(
        "--capability",
        choices=_OLDER,
        help=f"whose code a Hopper card runs in {' and '.join(AMPERE_SUITES)} (default: {_OLDER[0]})",
    )
    options = parser.parse_args()
    if ON_GPU and not torch.cuda.is_available():
        parser.error("there is no GPU. To try the benchmark itself, set W4A8_CPU=1 and pass --shapes tiny")
    hopper = ON_GPU and torch.cuda.get_device_capability()[0] == 9
    if os.environ.get(CAPABILITY):
        parser.error(f"{CAPABILITY} would change our kernels and not the peers'. Use --capability")
    if options.capability and not (hopper and set(options.suites) & set(AMPERE_SUITES)):
        parser.error(f"--capability is for {' and '.join(AMPERE_SUITES)} on a Hopper card")
    capability = (options.capability or _OLDER[0]) if hopper else None
    try:
        jobs = make_jobs(
            options.suites, options.backends, options.shapes, options.tokens, options.rounds, capability
        )
    except ValueError as error:
        parser.error(str(error))

    card = _card()
    gib = card["gib"] - _SPARE_GIB
    recorder = results.Recorder(options.out, jobs, card, f"{parser.prog} {shlex.join(sys.argv[1:])}")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("stopped; the rows so far are in the data files"))
    processes.run(jobs, options.out / "logs", gib, options.patience, recorder)
    files = {suite: data for suite, data in results.read(options.out).items() if suite in options.suites}
    print(summary(files))
    return int(any(gaps(data) for data in files.values()))


if __name__ == "__main__":
    sys.exit(main())
