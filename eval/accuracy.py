"""Task scores, KL divergence and top-1 agreement for several variants of a model, with the same settings.

    python -m eval.accuracy MODEL TEXT --variants unquantized CHECKPOINT --tasks gsm8k wikitext

Each variant gets one engine, from lm-eval's vLLM back end. Changes are from the first variant, on the same
documents. See docs/accuracy.md.
"""

import argparse
import tempfile
from importlib.metadata import version
from pathlib import Path
from typing import Any

from . import kl, tasks
from .variants import Variant, engine, parse_variants

_SETTINGS = ("limit", "shots", "chat", "max_length", "answer_tokens")


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    kl.add_arguments(parser)
    parser.set_defaults(variants=["unquantized", "weights-only", "int8", "fp8"])
    parser.add_argument(
        "--tasks",
        nargs="+",
        default=["wikitext", "gsm8k"],
        metavar="TASK",
        help="lm-eval's names, or TASK=TEST_FILE[,EXAMPLES_FILE] for local data (default: wikitext gsm8k)",
    )
    parser.add_argument("--limit", type=int, help="documents of each task (default: all)")
    parser.add_argument("--shots", type=int, help="examples in a prompt (default: the task's)")
    parser.add_argument("--chat", action="store_true", help="apply the model's chat template")
    parser.add_argument("--max-length", type=int, default=4096, help="of the context (default: %(default)s)")
    parser.add_argument("--answer-tokens", type=int, default=256, help="at most (default: %(default)s)")
    parser.add_argument("--gpu-memory", type=float, default=0.7, help="vLLM's share (default: %(default)s)")
    arguments = parser.parse_args(argv)
    if arguments.window + 2 > arguments.max_length:
        parser.error(f"--window must be {arguments.max_length - 2} at most, for this --max-length")
    return arguments


def evaluate(
    arguments: argparse.Namespace, variant: Variant, names: list[str], manager: Any, *reference: Any
) -> tuple[dict[str, Any], dict[str, list[dict[str, Any]]], dict[str, int]]:
    """One variant's KL figures, lm-eval's samples for each task, and the answers that were cut short."""
    from lm_eval import simple_evaluate
    from lm_eval.models.vllm_causallms import VLLM

    back_end: Any = None

    def start(path: str, **settings: Any) -> Any:
        nonlocal back_end
        back_end = VLLM(
            path,
            tokenizer=arguments.model,
            max_model_len=arguments.max_length,
            max_gen_toks=arguments.answer_tokens,
            gpu_memory_utilization=arguments.gpu_memory,
            **settings,
        )
        return back_end.model

    with engine(arguments.model, variant, start) as llm:
        row = kl.score(llm, *reference)
        logged = simple_evaluate(
            back_end,
            tasks=names,
            task_manager=manager,
            limit=arguments.limit,
            num_fewshot=arguments.shots,
            apply_chat_template=arguments.chat,
            gen_kwargs={"max_gen_toks": arguments.answer_tokens},
            bootstrap_iters=0,
        )["samples"]
    cut = {
        task: tasks.cut_short(rows, back_end.tokenizer, arguments.answer_tokens)
        for task, rows in logged.items()
    }
    return row, logged, cut


def describe(row: dict[str, Any]) -> str:
    lines = []
    for task, scores in row["tasks"].items():
        for metric, m in scores["metrics"].items():
            line = f"  {task} {metric.removesuffix(',none')}: {m['value']:.4f} ± {m['standard_error']:.4f}"
            lines.append(
                f"{line}, change {m['change']:+.4f} ± {m['change_standard_error']:.4f}, n={m['documents']}"
            )
        if scores["cut_short"]:
            lines.append(f"  {task}: {scores['cut_short']} answers reached --answer-tokens")
    return "\n".join(lines)


def main(argv: list[str] | None = None) -> None:
    arguments = parse_arguments(argv)
    variants, baseline = parse_variants(arguments.variants), {}
    with tempfile.TemporaryDirectory() as scratch:
        names, manager = tasks.load_tasks(arguments.tasks, Path(scratch))
        result, windows, expected = kl.prepare(arguments, scratch)
        result["versions"]["lm-eval"] = version("lm-eval")
        result["settings"] = {name: getattr(arguments, name) for name in _SETTINGS}
        for name, variant in variants.items():
            row, logged, cut = evaluate(arguments, variant, names, manager, windows, expected)
            row["tasks"] = {}
            for task, rows in logged.items():
                samples = tasks.samples_of(rows)
                metrics = tasks.summarize(samples, baseline.setdefault(task, samples))
                row["tasks"][task] = {"metrics": metrics, "cut_short": cut[task]}
            result["variants"][name] = row
            print(kl.describe(name, result["variants"]), describe(row), sep="\n", flush=True)
            kl.save(result, arguments.output)


if __name__ == "__main__":
    main()
