"""Task scores, KL divergence and top-1 agreement for several variants of a model, with the same settings.

    python -m eval.accuracy MODEL TEXT --variants unquantized CHECKPOINT --tasks gsm8k wikitext

Each variant gets one engine, from lm-eval's vLLM back end. Changes are from the first variant, on the same
documents. See docs/accuracy.md.
"""

import argparse
import json
import tempfile
from importlib.metadata import version
from pathlib import Path
from typing import Any

from vllm_w4a8.cli.compare import add_task_arguments
from vllm_w4a8.compare import cache, divergence, tasks
from vllm_w4a8.compare.settings import TaskSettings

from . import kl
from .variants import Variant, engine, identity, parse_variants

_SETTINGS = ("limit", "shots", "same_examples", "chat", "max_length", "answer_tokens", "engine")
_KL = "KL divergence"  # a measurement, beside the tasks


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    kl.add_arguments(parser)
    parser.set_defaults(variants=["unquantized", "weights-only", "int8", "fp8"])
    add_task_arguments(parser, ["wikitext", "gsm8k"])
    parser.add_argument("--max-length", type=int, default=4096, help="of the context (default: %(default)s)")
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
    settings = TaskSettings(**{name: getattr(arguments, name) for name in vars(TaskSettings())})

    def start(path: str, **fixed: Any) -> Any:
        nonlocal back_end
        back_end = VLLM(
            path,
            tokenizer=arguments.model,
            max_model_len=arguments.max_length,
            max_gen_toks=arguments.answer_tokens,
            gpu_memory_utilization=arguments.gpu_memory,
            **(fixed | arguments.engine),
        )
        return back_end.model

    with engine(arguments.model, variant, start) as llm:
        for name, path in missing.items():
            if name == _KL:
                cache.save(path, divergence.score(llm, reference))
            else:
                cache.save(path, tasks.run(back_end, loaded[name], settings))


def main(argv: list[str] | None = None) -> None:
    arguments = parse_arguments(argv)
    variants, baseline = parse_variants(arguments.variants), {}
    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.cache or Path(scratch)
        try:
            loaded = tasks.load_tasks(arguments.tasks, Path(scratch), arguments.same_examples)
        except ValueError as error:
            raise SystemExit(str(error)) from error
        result, reference = kl.prepare(arguments, folder)
        result["versions"]["lm-eval"] = version("lm-eval")
        result["settings"] = {name: getattr(arguments, name) for name in _SETTINGS}
        inputs: dict[str, Any] = {_KL: [window for window, _ in reference]}
        inputs |= {name: [name, tasks.contents(task), result["settings"]] for name, task in loaded.items()}
        for label, variant in variants.items():
            served = identity(arguments.model, variant), result["device"], result["versions"]
            files = {name: cache.file_for(folder, served, facts) for name, facts in inputs.items()}
            if missing := {name: path for name, path in files.items() if not path.exists()}:
                measure(arguments, variant, missing, loaded, reference)
            found = {name: cache.load(path) for name, path in files.items()}
            row = result["variants"][label] = found.pop(_KL)
            baseline = baseline or found
            row["tasks"] = tasks.paired(found, baseline)
            print(kl.describe(label, result["variants"]), tasks.describe(row["tasks"]), sep="\n", flush=True)
            kl.save(result, arguments.output)


if __name__ == "__main__":
    main()
