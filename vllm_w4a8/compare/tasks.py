"""lm-eval's tasks on hub data or local files, and error bars for their scores."""

import functools
import hashlib
import json
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from .settings import TaskSettings

_PAGE = 4000  # characters of a text file that make one document
_RESAMPLES = 2000
_FROM_LOSS: dict[str, Any] = {
    "word_perplexity": np.exp,
    "byte_perplexity": np.exp,
    "bits_per_byte": lambda x: x / np.log(2),
}

Samples = dict[str, list[Any]]  # by metric, for each document: its score, or a log-likelihood and a length


@functools.cache
def _catalogue() -> Any:
    from lm_eval.tasks import TaskManager

    return TaskManager()


def load_tasks(specs: Sequence[str], folder: Path, same_examples: bool) -> dict[str, Any]:
    """lm-eval's tasks by name. `TASK=TEST[,EXAMPLES]` reads local files instead of the hub."""
    if not find_spec("lm_eval"):
        raise ValueError("--tasks needs lm-eval: pip install 'vllm-w4a8[eval]'")
    from lm_eval.api.samplers import FirstNSampler

    manager, wanted = _catalogue(), []
    for spec in specs:
        name, _, files = spec.partition("=")
        if name not in manager.all_tasks:
            raise ValueError(f"lm-eval has no task {name}")
        if not files:
            wanted.append(name)
            continue
        if name not in manager.all_subtasks:
            raise ValueError(f"{name} is a group of tasks, and only one task can read local files")
        stem = folder / f"{name}_local"
        config = {"include": str(manager.task_index[name].yaml_path), "task": stem.name, "tag": []}
        wanted.append(f"{stem}.yaml")
        Path(wanted[-1]).write_text(json.dumps(config | _local_data(files.split(","), stem)))
    loaded = manager.load(wanted)["tasks"]
    for task in loaded.values():
        if same_examples and hasattr(task, "sampler"):
            task.sampler = FirstNSampler(task.sampler.df)
    return loaded


def _local_data(files: list[str], stem: Path) -> dict[str, Any]:
    if missing := [file for file in files if not Path(file).is_file()]:
        raise ValueError(f"{missing[0]} is not a file")
    if Path(files[0]).suffix == ".txt":  # the `wikitext` task's rows
        pages = [""]
        for line in Path(files[0]).read_text(encoding="utf-8-sig").splitlines(keepends=True):
            if len(pages[-1]) > _PAGE and line.strip():
                pages.append("")
            pages[-1] += line
        files = [f"{stem}.jsonl"]
        Path(files[0]).write_text("".join(json.dumps({"page": page}) + "\n" for page in pages))
    examples = "train" if len(files) > 1 else None
    return {
        "dataset_path": "parquet" if files[0].endswith(".parquet") else "json",
        "dataset_name": None,
        "dataset_kwargs": {
            "data_files": dict(zip(("test", "train"), files, strict=False)),
            "cache_dir": str(stem),
        },
        "test_split": "test",
        "validation_split": None,
        "training_split": examples,
        "fewshot_split": examples,
    }


def contents(task: Any) -> str:
    """A digest of a task's documents, its examples, and how it words a question and an answer."""
    rows = [list(task.eval_docs), list(task.sampler.df) if hasattr(task, "sampler") else []]
    rows.append([task.doc_to_text(rows[0][0]), task.doc_to_target(rows[0][0])])
    return hashlib.sha256(json.dumps(rows, default=str).encode()).hexdigest()


def back_end(arguments: Any, settings: TaskSettings) -> Any:
    """lm-eval's, whose `model` is the engine with these `EngineArgs`."""
    from lm_eval.models.vllm_causallms import VLLM

    fields = dict(vars(arguments))
    return VLLM(fields.pop("model"), max_gen_toks=settings.answer_tokens, **fields)


def run(back_end: Any, task: Any, settings: TaskSettings) -> dict[str, Any]:
    """A task's samples, and how many of its answers reached the limit."""
    from lm_eval import simple_evaluate

    (logged,) = simple_evaluate(
        back_end,
        tasks=[task],
        task_manager=_catalogue(),
        limit=settings.limit,
        num_fewshot=settings.shots,
        apply_chat_template=settings.chat,
        gen_kwargs={"max_gen_toks": settings.answer_tokens},
        bootstrap_iters=0,
    )["samples"].values()
    cut = _cut_short(logged, back_end.tokenizer, settings.answer_tokens)
    return {"samples": _samples_of(logged), "cut_short": cut}


def _samples_of(logged: list[dict[str, Any]]) -> Samples:
    """Each document's scores, for the metrics that are means or perplexities."""
    columns: dict[str, list[Any]] = {}
    for sample in sorted(logged, key=lambda sample: sample["doc_id"]):
        for metric in sample["metrics"]:
            if metric in _FROM_LOSS or (np.isscalar(sample[metric]) and metric != "perplexity"):
                columns.setdefault(f"{metric},{sample['filter']}", []).append(sample[metric])
    return {name: np.array(values, dtype=float).tolist() for name, values in columns.items()}


def paired(found: dict[str, Any], baseline: dict[str, Any]) -> dict[str, Any]:
    """By task, the summary of what `run` found."""
    return {
        name: {
            "metrics": summarize(task["samples"], baseline[name]["samples"]),
            "cut_short": task["cut_short"],
        }
        for name, task in found.items()
    }


def describe(summaries: dict[str, Any]) -> str:
    lines = []
    for task, scores in summaries.items():
        for metric, m in scores["metrics"].items():
            line = f"  {task} {metric.removesuffix(',none')}: {m['value']:.4f} ± {m['standard_error']:.4f}"
            lines.append(
                f"{line}, change {m['change']:+.4f} ± {m['change_standard_error']:.4f}, n={m['documents']}"
            )
        if scores["cut_short"]:
            lines.append(f"  {task}: {scores['cut_short']} answers reached --answer-tokens")
    return "\n".join(lines)


def summarize(samples: Samples, baseline: Samples) -> dict[str, dict[str, float]]:
    """Each metric, and its change from the baseline, with standard errors from a paired bootstrap."""
    summary = {}
    for name, values in samples.items():
        draws = np.random.default_rng(0).integers(len(values), size=(_RESAMPLES + 1, len(values)))
        draws[0] = np.arange(len(values))
        ours, theirs = (_aggregate(name, np.array(rows[name])[draws]) for rows in (samples, baseline))
        figures = {
            "value": ours[0],
            "standard_error": ours[1:].std(),
            "change": ours[0] - theirs[0],
            "change_standard_error": (ours - theirs)[1:].std(),
        }
        summary[name] = {key: round(float(x), 5) for key, x in figures.items()} | {"documents": len(values)}
    return summary


def _aggregate(name: str, draws: np.ndarray) -> np.ndarray:
    if transform := _FROM_LOSS.get(name.partition(",")[0]):
        return transform(-draws[..., 0].sum(1) / draws[..., 1].sum(1))
    return draws.mean(1)


def _cut_short(logged: list[dict[str, Any]], tokenizer: Any, limit: int) -> int:
    """How many generated answers are as long as the limit allows."""
    answers = {sample["doc_id"]: sample["resps"][0][0] for sample in logged}.values()
    return sum(
        isinstance(a, str) and len(tokenizer.encode(a, add_special_tokens=False)) >= limit for a in answers
    )
