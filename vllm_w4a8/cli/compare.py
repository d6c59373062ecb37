"""Measure how far quantized checkpoints are from their model."""

import argparse
import json
import sys
import tempfile
from contextlib import redirect_stdout
from dataclasses import fields
from itertools import takewhile
from pathlib import Path
from typing import Any

from ..compare.settings import CHATS, Settings
from ..offline.engine import keep_in_process

TAKES_ENGINE_ARGUMENTS = True

_NUMBERS = {
    "tokens": "to score in each text, at most",
    "window": "tokens in a passage or an answer, at most",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s MODEL [CHECKPOINT ...] [options] [arguments of vllm serve]"
    parser.add_argument("model", help="the reference, which runs on stock vLLM: a folder or a hub name")
    parser.add_argument(
        "--text",
        nargs="+",
        default=Settings.text,
        metavar="DATA",
        help=f"data as the quantizer reads it, or `{CHATS}` for the model's own answers (default: {CHATS})",
    )
    parser.add_argument("--columns", nargs="+", default=(), metavar="NAME", help="to read from each row")
    parser.add_argument("--split", default=Settings.split, help="of a data set (default: %(default)s)")
    for name, text in _NUMBERS.items():
        help = f"{text} (default: %(default)s)"
        parser.add_argument(f"--{name}", type=int, default=getattr(Settings, name), metavar="N", help=help)
    add_task_arguments(parser, [])
    parser.add_argument("--stock", action="store_true", help="serve the checkpoints without the flag too")
    parser.add_argument("--cache", type=Path, metavar="FOLDER", help="keeps what later runs can use again")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.epilog = "Each CHECKPOINT runs under the flag. With none, MODEL does, rounded on load."


def add_task_arguments(parser: argparse.ArgumentParser, tasks: list[str]) -> None:
    parser.add_argument(
        "--tasks",
        nargs="+",
        default=tasks,
        metavar="TASK",
        help="lm-eval's names, or TASK=TEST_FILE[,EXAMPLES_FILE] for local data "
        f"(default: {' '.join(tasks) or 'none'})",
    )
    parser.add_argument("--limit", type=int, metavar="N", help="documents of each task (default: all)")
    parser.add_argument("--shots", type=int, metavar="N", help="examples in a prompt (default: the task's)")
    parser.add_argument(
        "--same-examples", action="store_true", help="the first ones in every prompt, so vLLM reads them once"
    )
    parser.add_argument("--chat", action="store_true", help="put tasks in the model's chat template")
    parser.add_argument(
        "--answer-tokens",
        type=int,
        default=Settings.answer_tokens,
        metavar="N",
        help="of a task's answer, at most (default: %(default)s)",
    )


def run(arguments: argparse.Namespace) -> None:
    settings = Settings(**{field.name: getattr(arguments, field.name) for field in fields(Settings)})
    # argparse cannot tell a checkpoint from the value of an argument that it does not know.
    named = list(takewhile(lambda word: not word.startswith("-"), arguments.engine_arguments))
    given = arguments.engine_arguments[len(named) :]
    if settings.stock and not named:
        raise ValueError("--stock needs a CHECKPOINT, or the model would be compared with itself")
    with tempfile.TemporaryDirectory() as scratch, redirect_stdout(sys.stderr):
        keep_in_process()
        from ..compare.comparison import compare

        (folder := arguments.cache or Path(scratch)).mkdir(parents=True, exist_ok=True)
        result = compare(arguments.model, named or [arguments.model], settings, given, folder)
    print(json.dumps(result, indent=1) if arguments.json else _as_text(result))


def _as_text(result: dict[str, Any]) -> str:
    from ..compare.tasks import describe

    rows, stock = result["checkpoints"], result["settings"]["stock"]
    labels = {name: "rounded on load" if name == result["model"] and not stock else name for name in rows}
    width = max(map(len, labels.values())) + 2
    lines = [f"Against {result['model']} on stock vLLM, on {result['device']}. ± is a standard error."]
    for text, first in next(iter(rows.values()))["texts"].items():
        title = "Its own answers in chats" if text == CHATS else text
        lines += ["", f"{title}: {sum(first['tokens_by_window']):,} tokens"]
        lines.append(
            f"{'':{width}}{'KL, nats':18}{'same top token':17}{'KL less the first' * (len(rows) > 1)}"
        )
        for name, row in rows.items():
            each = row["texts"][text]
            kl = f"{each['kl']:.4f} ± {each['kl_standard_error']:.4f}"
            top = f"{each['top1_agreement']:.1%} ± {each['top1_standard_error']:.1%}"
            lines.append(f"{labels[name]:{width}}{kl:18}{top:17}")
            if "kl_change" in each:
                lines[-1] += f"{each['kl_change']:+.4f} ± {each['kl_change_standard_error']:.4f}"
    if result["tasks"]:
        lines += ["", "Tasks, with the paired change from the model", "stock vLLM", describe(result["tasks"])]
        lines += [f"{labels[name]}\n{describe(row['tasks'])}" for name, row in rows.items()]
    return "\n".join(line.rstrip() for line in lines)
