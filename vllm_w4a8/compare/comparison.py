"""One comparison: checks its inputs, runs the engines that the cache cannot spare, and pairs the results."""

import tempfile
from collections.abc import Sequence
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

from huggingface_hub import try_to_load_from_cache
from transformers import AutoTokenizer

from ..offline.engine import device_name, engine_arguments
from ..offline.process import in_new_process
from ..quantize.calibration import prompt_start
from . import cache, divergence, tasks, texts
from .measuring import Job, Text, measure
from .settings import CHATS, Settings, TaskSettings

if TYPE_CHECKING:
    from vllm.config import ModelConfig

_TASK_CONTEXT = 4096
_OURS = ["--max-logprobs=-1", "--gpu-memory-utilization=0.85"]  # whole distributions take room


def compare(
    model: str, checkpoints: Sequence[str], settings: Settings, given: Sequence[str], folder: Path
) -> dict[str, Any]:
    """`model` on stock vLLM against `checkpoints` under the flag. Engines also get the `given` arguments."""
    facts: dict[str, Any] = {
        "device": device_name(),
        "versions": {name: version(name) for name in ("vllm-w4a8", "vllm")},
    }
    config = _config_of(model, given, True)
    configs = {name: _config_of(name, given, settings.stock) for name in checkpoints}
    for name, other in configs.items():
        if (size := other.get_vocab_size()) != config.get_vocab_size():
            raise ValueError(
                f"{name} has a vocabulary of {size}, and {model} one of {config.get_vocab_size()}"
            )
    contents = _task_contents(settings)
    if contents:
        facts["versions"] |= {"lm-eval": version("lm-eval")}
    reference = [facts["device"], version("vllm"), _identity(config), _for_stock(model, given)]
    scored = _texts(config, settings, folder, reference)
    arguments = [*_OURS, *_sized_for(scored, settings, config), *given]

    def run(name: str, identity: list[Any], is_reference: bool) -> tuple[list[Any], dict[str, Any]]:
        files = [
            (t, t.file if is_reference else cache.file_for(folder, identity, t.file.name)) for t in scored
        ]
        task_files = {task: cache.file_for(folder, identity, task, what) for task, what in contents.items()}
        missing = {task: file for task, file in task_files.items() if not file.exists()}
        job = Job(
            name, is_reference, config.tokenizer, arguments, [p for p in files if not p[1].exists()], missing
        )
        try:
            if job.texts or job.tasks:
                in_new_process(measure, job, settings)
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from error
        return [cache.load(file) for _, file in files], {
            task: cache.load(f) for task, f in task_files.items()
        }

    _, baseline = run(model, reference, True)
    rows: dict[str, Any] = {}
    for name, other in configs.items():
        figures, found = run(name, [facts, _identity(other), given, settings.stock], False)
        rows[name] = {"texts": dict(zip((text.name for text in scored), figures, strict=True))}
        rows[name]["tasks"] = tasks.paired(found, baseline)
    for row in list(rows.values())[1:]:
        for name, each in row["texts"].items():
            first = rows[checkpoints[0]]["texts"][name]
            each["kl_change"], each["kl_change_standard_error"] = divergence.change(each, first)
    result = {"model": model, **facts, "settings": asdict(settings), "engine_arguments": list(given)}
    return result | {"tasks": tasks.paired(baseline, baseline), "checkpoints": rows}


def _config_of(model: str, given: Sequence[str], stock: bool) -> "ModelConfig":
    config = engine_arguments(model, given, stock).create_model_config()
    if config.runner_type != "generate":
        raise ValueError(f"{model} does not predict tokens, so it has no distributions to compare")
    return config


def _identity(config: "ModelConfig") -> list[Any]:
    """A hub model counts by its snapshot, whose path names the commit."""
    if Path(config.model).is_dir():
        return [str(Path(config.model).resolve()), cache.state_of(config.model)]
    return [config.model, str(try_to_load_from_cache(config.model, "config.json", revision=config.revision))]


def _for_stock(model: str, given: Sequence[str]) -> dict[str, str]:
    """What the arguments change without the flag, so that other options share one reference.

    Defaults are left out, because some differ in each process.
    """
    chosen, usual = (vars(engine_arguments(model, some, stock=True)) for some in (given, ()))
    return {name: repr(value) for name, value in chosen.items() if repr(value) != repr(usual[name])}


def _task_contents(settings: Settings) -> dict[str, Any]:
    """By task, all that its scores depend on."""
    if not settings.tasks:
        return {}
    chosen = {name: getattr(settings, name) for name in vars(TaskSettings())}
    with tempfile.TemporaryDirectory() as scratch:
        loaded = tasks.load_tasks(settings.tasks, Path(scratch), settings.same_examples)
        return {name: [tasks.contents(task), chosen, version("lm-eval")] for name, task in loaded.items()}


def _texts(config: "ModelConfig", settings: Settings, folder: Path, reference: list[Any]) -> list[Text]:
    tokenizer = AutoTokenizer.from_pretrained(
        config.tokenizer, revision=config.tokenizer_revision, trust_remote_code=config.trust_remote_code
    )
    found, sizes = [], (settings.tokens, settings.window)
    for name in dict.fromkeys(settings.text):
        passages, questions = [], []
        if name == CHATS:
            questions = texts.questions(tokenizer, *sizes)
        else:
            tokens = texts.read_tokens(
                name, tokenizer, settings.tokens, tuple(settings.columns), settings.split
            )
            try:
                passages = texts.cut_windows(tokens, *sizes, prompt_start(tokenizer))
            except ValueError as error:
                raise ValueError(f"{name} is too short: {error}") from None
        found.append(
            Text(name, cache.file_for(folder, reference, sizes, passages, questions), passages, questions)
        )
    return found


def _sized_for(scored: list[Text], settings: Settings, config: "ModelConfig") -> list[str]:
    """Arguments for an engine that holds the longest passage, and starts quickly if it has no tasks."""
    prompt = max((len(tokens) for text in scored for tokens, _ in text.questions), default=1)
    if (needed := prompt + settings.window + 1) > config.max_model_len:
        raise ValueError(
            f"--window {settings.window} needs {needed} tokens, and the model takes {config.max_model_len}"
        )
    if settings.tasks:
        return [f"--max-model-len={min(config.max_model_len, max(needed, _TASK_CONTEXT))}"]
    return [f"--max-model-len={needed}", "--enforce-eager"]
