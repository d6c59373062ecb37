"""What one engine measures, in a process of its own."""

import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from tqdm import tqdm

from ..generation.answers import answers
from ..offline.engine import engine_arguments, shut_down_after
from . import cache, divergence, tasks, texts
from .settings import Settings
from .texts import Passage

if TYPE_CHECKING:
    from vllm import LLM


@dataclass(frozen=True)
class Text:
    """The reference writes its passages to `file`, last, and their log-probabilities beside it."""

    name: str
    file: Path
    passages: list[Passage]  # or, for chats:
    questions: list[tuple[list[int], int]]

    def table(self, index: int) -> Path:
        return self.file.with_name(f"{self.file.stem}-{index}.npy")

    def references(self) -> list[tuple[Passage, Path]]:
        return [(Passage(*passage), self.table(index)) for index, passage in enumerate(cache.load(self.file))]


@dataclass(frozen=True)
class Job:
    """The measurements that the cache lacks, each with the file for it."""

    model: str
    is_reference: bool
    tokenizer: str
    arguments: list[str]
    texts: list[tuple[Text, Path]]
    tasks: dict[str, Path]


def measure(job: Job, settings: Settings) -> None:
    from vllm import LLM

    stock = job.is_reference or settings.stock
    print(f"{job.model}: starting {'on stock vLLM' if stock else 'under the flag'}", file=sys.stderr)
    arguments = engine_arguments(job.model, job.arguments, stock)
    arguments.tokenizer = job.tokenizer
    back_end = tasks.back_end(arguments, settings) if job.tasks else None
    llm = back_end.model if back_end else LLM.from_engine_args(arguments)
    with shut_down_after(llm.llm_engine), tempfile.TemporaryDirectory() as scratch:
        for text, file in job.texts:
            if job.is_reference:
                _record(llm, text, settings)
            else:
                cache.save(file, divergence.score(llm, tqdm(text.references(), text.name, unit="passage")))
        loaded = tasks.load_tasks(settings.tasks, Path(scratch), settings.same_examples) if job.tasks else {}
        for name, file in job.tasks.items():
            cache.save(file, tasks.run(back_end, loaded[name], settings))


def _record(llm: "LLM", text: Text, settings: Settings) -> None:
    passages = text.passages
    if text.questions:
        with tqdm(desc="Answering", unit="token") as bar:
            found = answers(llm, text.questions, settings.window, bar.update)
        passages = texts.chats([tokens for tokens, _ in text.questions], found, settings.tokens)
    for index, passage in enumerate(tqdm(passages, text.name, unit="passage")):
        cache.save(text.table(index), divergence.engine_logprobs(llm, passage).numpy())
    cache.save(text.file, passages)
