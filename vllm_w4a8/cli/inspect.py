"""Say whether a checkpoint will serve, what its layers will run and how much memory they take."""

import argparse
import json
import os
import re
import sys
from contextlib import nullcontext, redirect_stdout
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .. import cpu
from ..offline.engine import engine_arguments, keep_in_process

if TYPE_CHECKING:
    from ..engine.forecast import Forecast

TAKES_ENGINE_ARGUMENTS = True
_HOPPER = 90
_AS_EMBEDDER = {"runner": "pooling", "convert": "embed"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a folder or a hub name; only configs and tensor headers are read")
    parser.add_argument(
        "--capability",
        type=_capability,
        metavar="X.Y",
        help="the GPU's compute capability (default: this machine's, or 9.0 if it has no GPU)",
    )
    parser.add_argument("--tensor-parallel-size", "-tp", type=int, default=1, metavar="N")
    parser.add_argument("--revision", help="of a hub model")
    parser.add_argument(
        "--json", action="store_true", help="print one JSON object, with every layer and norm"
    )
    parser.epilog = "After MODEL, add other arguments that you serve with, such as --additional-config."


def _capability(text: str) -> int:
    if not re.fullmatch(r"\d{1,2}\.\d", text) or float(text) < 8:
        raise argparse.ArgumentTypeError(f"it must be 8.0 or later, and written so, not {text!r}")
    return int(text.replace(".", ""))


def run(arguments: argparse.Namespace) -> None:
    """Exits with status 1 if the checkpoint will not serve."""
    if arguments.tensor_parallel_size < 1:
        raise ValueError(f"--tensor-parallel-size must be at least 1, not {arguments.tensor_parallel_size}")
    folder = Path(arguments.model)
    is_path = folder.exists() or arguments.model.startswith(("/", "."))
    if is_path and not any((folder / name).is_file() for name in ("config.json", "params.json")):
        raise FileNotFoundError(f"{folder} has no config.json")
    with redirect_stdout(sys.stderr):  # where vLLM logs
        result, setting = _foresee(arguments)
    print(json.dumps(_as_json(result, setting), indent=1) if arguments.json else _as_text(result, setting))
    if result.serves is False:
        raise SystemExit(1)


def _foresee(arguments: argparse.Namespace) -> tuple["Forecast", dict[str, Any]]:
    import torch

    keep_in_process()
    supposed = arguments.capability or (None if cpu.enabled() or torch.cuda.is_available() else _HOPPER)
    if supposed:  # vLLM needs some platform to build a model on
        os.environ[cpu.SWITCH] = "1"
    from ..engine.forecast import forecast
    from ..layers.target import Target

    given = engine_arguments(arguments.model, [*arguments.engine_arguments, "--skip-tokenizer-init"])
    given.tensor_parallel_size, given.revision = arguments.tensor_parallel_size, arguments.revision
    given.distributed_executor_backend = "mp"  # or vLLM would count this machine's GPUs
    target = Target(supposed, present=False) if supposed else Target.here()
    setting = dict(model=arguments.model, tensor_parallel_size=given.tensor_parallel_size, target=str(target))
    with cpu.only_building() if supposed else nullcontext():
        result = forecast(replace(given), target)
        # A checkpoint that was saved without its head does not say that it is an embedder.
        if result.serves is False and given.runner == given.convert == "auto":
            as_embedder = forecast(replace(given, **_AS_EMBEDDER), target)  # type: ignore[arg-type]
            if as_embedder.serves:
                return as_embedder, setting | {"needs": _AS_EMBEDDER}
    return result, setting | {"needs": {}}


def _as_json(result: "Forecast", setting: dict[str, Any]) -> dict[str, Any]:
    summary = result.report.layers if result.report else {}
    held = result.report.bytes_packed if result.report else 0
    return setting | asdict(result) | {"summary": summary, "bytes_per_rank": held}


def _as_text(result: "Forecast", setting: dict[str, Any]) -> str:
    model, where = (
        setting["model"],
        f"{setting['target']}, at tensor-parallel size {setting['tensor_parallel_size']}",
    )
    if result.serves is None:
        return f"Only start-up can tell about {model}:\n  {result.problem}"
    if not result.serves:
        return f"{model} will not serve {where}.\n  {result.problem}"
    needs = "".join(f" --{key} {value}" for key, value in setting["needs"].items())
    hoisted = dict.fromkeys(
        re.sub(r"\.\d+\.", ".*.", name) for name, is_hoisted in result.norms.items() if is_hoisted
    )
    lines = [f"{model} ({result.format}) will serve {where}{needs and ', with'}{needs}.", str(result.report)]
    lines += [f"    {name}" for name in hoisted]
    if setting["tensor_parallel_size"] > 1:
        lines.append(
            f"That is one rank. The whole model is {result.bytes_unquantized / 2**30:.2f} GiB at 16 bits."
        )
    if result.assumptions:
        lines.append(f"The tensors' values were not read. This assumes that {'; '.join(result.assumptions)}.")
    return "\n".join(lines)
