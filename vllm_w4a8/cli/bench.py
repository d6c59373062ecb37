"""Time a model on this machine, with the flag and without."""

import argparse
import json
import statistics
import sys
from typing import TYPE_CHECKING, Any

from .. import cpu
from ..errors import NAME
from ..offline.engine import engine_arguments, shut_down_after
from ..offline.process import in_new_process
from ..offline.timing import decode_ms_per_token, prefill_tokens_per_s

if TYPE_CHECKING:
    from vllm import LLM

TAKES_ENGINE_ARGUMENTS = True

_STOCK, _PREFILL = "stock", "prefill_tokens_per_s"
# Each with its meaning, and its default on a GPU and in CPU mode.
_SIZES = {
    "batch": ("requests at once", 64, 4),
    "prompt_tokens": ("in each prompt, for prefill", 512, 64),
    "answer_tokens": ("decoded for each request", 64, 8),
    "rounds": ("of which the median counts", 5, 3),
}
_SHORT_PROMPT = 16  # before decoding

Figures = dict[str, Any]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a folder or a hub name")
    for name, (text, on_gpu, on_cpu) in _SIZES.items():
        help = f"{text} (default: {on_gpu}, or {on_cpu} in CPU mode)"
        parser.add_argument(f"--{name.replace('_', '-')}", type=int, metavar="N", help=help)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.epilog = "After MODEL, add other arguments that you serve with, such as --additional-config."


def run(arguments: argparse.Namespace) -> None:
    """Stock vLLM may lack the memory or the kernels for the model. The table then says so."""
    for name, (_, *defaults) in _SIZES.items():
        if getattr(arguments, name) is None:
            setattr(arguments, name, defaults[cpu.enabled()])
        elif getattr(arguments, name) < 1:
            raise ValueError(f"--{name.replace('_', '-')} must be at least 1, not {getattr(arguments, name)}")
    ours = in_new_process(_time, arguments, NAME)
    try:
        stock = in_new_process(_time, arguments, _STOCK)
        del stock["device"]
    except ValueError as error:
        stock = {"failure": str(error)}
    result = {"model": arguments.model, "device": ours.pop("device")}
    result |= {name: getattr(arguments, name) for name in _SIZES} | {NAME: ours, _STOCK: stock}
    print(json.dumps(result, indent=1) if arguments.json else _as_text(result))


def _time(arguments: argparse.Namespace, side: str) -> Figures:
    print(f"{side}: starting the engine. A first run can take a few minutes.", file=sys.stderr)
    import torch
    from tqdm import trange

    llm = _start(arguments, side)
    with shut_down_after(llm.llm_engine):
        _round(llm, arguments)  # whatever still has to compile does so now
        rounds = [_round(llm, arguments) for _ in trange(arguments.rounds, desc=side, unit="round")]
        held = sum(llm.collective_rpc(weight_bytes))
    figures: Figures = {key: statistics.median(each[key] for each in rounds) for key in rounds[0]}
    device = "the CPU" if cpu.enabled() else torch.cuda.get_device_name()
    return figures | {"weights_gib": held / 2**30, "device": device}


def _start(arguments: argparse.Namespace, side: str) -> "LLM":
    from vllm import LLM

    length = max(arguments.prompt_tokens, _SHORT_PROMPT + arguments.answer_tokens) + 2
    fixed = ["--skip-tokenizer-init", "--no-enable-prefix-caching", "--max-model-len", str(length)]
    given = engine_arguments(arguments.model, [*arguments.engine_arguments, *fixed], stock=side == _STOCK)
    return LLM.from_engine_args(given)


def weight_bytes(worker: Any) -> int:
    if cpu.enabled():  # vLLM's own count includes other processes
        from ..report import report

        return report(worker.get_model()).bytes_held
    return int(worker.model_runner.model_memory_usage)


def _round(llm: "LLM", arguments: argparse.Namespace) -> dict[str, float]:
    batch, steps = arguments.batch, arguments.answer_tokens
    return {
        _PREFILL: prefill_tokens_per_s(llm, batch, arguments.prompt_tokens),
        "single_ms_per_token": decode_ms_per_token(llm, 1, _SHORT_PROMPT, steps),
        "batch_ms_per_token": decode_ms_per_token(llm, batch, _SHORT_PROMPT, steps),
    }


def _as_text(result: dict[str, Any]) -> str:
    ours, stock = result[NAME], result[_STOCK]
    titles = {
        _PREFILL: "Prefill, tokens/s",
        "single_ms_per_token": "One request, ms per token",
        "batch_ms_per_token": f"{result['batch']} requests, ms per token",
        "weights_gib": "Weights, GiB",
    }
    lines = [f"{result['model']} on {result['device']}", f"{'':30}{_STOCK:>10}{NAME:>10}{'gain':>8}"]
    for key, title in titles.items():
        digits = 0 if key == _PREFILL else 2
        theirs = gain = "-"
        if key in stock:
            theirs = f"{stock[key]:,.{digits}f}"
            gain = f"{ours[key] / stock[key] if key == _PREFILL else stock[key] / ours[key]:.2f}x"
        lines.append(f"{title:30}{theirs:>10}{ours[key]:>10,.{digits}f}{gain:>8}")
    if "failure" in stock:
        lines.append(f"Stock vLLM did not start: {stock['failure']}")
    return "\n".join(lines)
