"""Task scores, KL divergence and top-1 agreement for several variants of a model, with the same settings.

    python -m eval.accuracy MODEL TEXT --variants unquantized CHECKPOINT --tasks gsm8k wikitext

Each variant gets one engine, from lm-eval's vLLM back end. Changes are from the first variant, on the same
documents. See docs/accuracy.md.
"""

import argparse
import hashlib
import json
import tempfile
from importlib.metadata import version
from pathlib import Path
from typing import Any

from . import kl, tasks
from .variants import Variant, engine, identity, parse_variants

_SETTINGS = ("limit", "shots", "same_examples", "chat", "max_length", "answer_tokens", "engine")
_KL = "KL divergence"  # a measurement, beside the tasks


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
    parser.add_argument(
        "--same-examples", action="store_true", help="the first ones in every prompt, so vLLM reads them once"
    )
    parser.add_argument("--chat", action="store_true", help="apply the model's chat template")
    parser.add_argument("--max-length", type=int, default=4096, help="of the context (default: %(default)s)")
    parser.add_argument("--answer-tokens", type=int, default=256, help="at most (default: %(default)s)")
    parser.add_argument("--gpu-memory", type=float, default=0.7, help="vLLM's share (default: %(default)s)")
    parser.add_argument(
        "--engine", type=json.loads, default={}, metavar="JSON", help="more arguments of vllm.LLM"
    )
    arguments = parser.parse_args(argv)
    if not isinstance(arguments.engine, dict):
        parser.error("""--engine takes an object, such as '{"block_size": 16}'""")
    if arguments.window + 2 > arguments.max_length:
        parser.error(f"--window must be {arguments.max_length - 2} at most, for this --max-length")
    return arguments


def measure(
    arguments: argparse.Namespace,
    variant: Variant,
    missing: dict[str, Path],
    loaded: dict[str, Any],
    reference: kl.Reference,
) -> None:
    """Start one engine, and write each missing measurement of the variant to its file."""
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
            **(settings | arguments.engine),
        )
        return back_end.model

    with engine(arguments.model, variant, start) as llm:
        for name, path in missing.items():
            found = kl.score(llm, reference) if name == _KL else tasks.run(back_end, loaded[name], arguments)
            path.with_suffix(".partial").write_text(json.dumps(found))
            path.with_suffix(".partial").replace(path)


def file_for(folder: Path, *facts: Any) -> Path:
    """Where the measurement that depends on exactly these facts is kept."""
    return folder / f"{hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()}.json"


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
        folder = arguments.cache or Path(scratch)
        loaded = tasks.load_tasks(arguments.tasks, Path(scratch), arguments.same_examples)
        result, reference = kl.prepare(arguments, folder)
        result["versions"]["lm-eval"] = version("lm-eval")
        result["settings"] = {name: getattr(arguments, name) for name in _SETTINGS}
        inputs: dict[str, Any] = {_KL: reference.windows}
        inputs |= {name: [name, tasks.contents(task), result["settings"]] for name, task in loaded.items()}
        for label, variant in variants.items():
            served = identity(arguments.model, variant), result["device"], result["versions"]
            files = {name: file_for(folder, served, facts) for name, facts in inputs.items()}
            if missing := {name: path for name, path in files.items() if not path.exists()}:
                measure(arguments, variant, missing, loaded, reference)
            found = {name: json.loads(path.read_text()) for name, path in files.items()}
            row = result["variants"][label] = found.pop(_KL) | {"tasks": {}}
            for name, task in found.items():
                metrics = tasks.summarize(task["samples"], baseline.setdefault(name, task["samples"]))
                row["tasks"][name] = {"metrics": metrics, "cut_short": task["cut_short"]}
            print(kl.describe(label, result["variants"]), describe(row), sep="\n", flush=True)
            kl.save(result, arguments.output)


if __name__ == "__main__":
    main()
