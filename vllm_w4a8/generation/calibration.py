"""Writes a model's own calibration data: JSON lines of `text`, each a whole chat with its special tokens."""

import json
import os
import sys
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from .. import cpu
from ..offline.engine import engine_arguments, shut_down_after
from ..offline.process import in_new_process
from . import prompts
from .answers import answers

_LONGEST_ANSWER, _LONGEST_PROMPT = 1024, 2048
_ROUND = 256  # chats at most; each round is saved
_WEIGHTS_SHARE = 0.7  # of the GPUs' free memory, above which the model is rounded on load


@dataclass(frozen=True)
class Job:
    model: Path
    weight_bytes: int
    is_fp8: bool
    context: int  # the most tokens that the model takes
    tokens: int  # to write, at least
    length: int  # of the windows that they will fill
    seed: int
    engine_arguments: tuple[str, ...]
    progress: bool


def write(job: Job, file: Path, tokenizer: Any, environment: dict[str, str]) -> None:
    """Add to `file` until it has enough. A run that was cut off goes on to the same bytes."""
    if _count(_rows(file), tokenizer) < job.tokens:
        try:
            in_new_process(_write, job, file, tokenizer, environment=environment)
        except ValueError as error:
            raise ValueError(
                f"the model could not write its own calibration data ({error}). Give --calibration, or "
                "arguments for its engine such as --tensor-parallel-size."
            ) from error


def rounds_on_load(job: Job, gpus: int) -> bool:
    if cpu.enabled():
        return job.is_fp8  # stock vLLM has no kernels for it there
    import torch

    return job.weight_bytes > _WEIGHTS_SHARE * gpus * torch.cuda.mem_get_info()[0]


def _write(job: Job, file: Path, tokenizer: Any) -> None:
    from tqdm import tqdm
    from vllm import LLM

    longest = min(_LONGEST_ANSWER, max(1, job.length // 2))
    context = min(job.context, _LONGEST_PROMPT + longest)
    given = [f"--max-model-len={context}", *job.engine_arguments]
    arguments = engine_arguments(str(job.model), given)
    rounded = rounds_on_load(job, arguments.tensor_parallel_size * arguments.pipeline_parallel_size)
    if job.progress:
        how = "rounded on load" if rounded else "as it is stored"
        print(f"Starting the model, {how}, to write its calibration data.", file=sys.stderr)
    llm = LLM.from_engine_args(engine_arguments(str(job.model), given, stock=not rounded))
    rows = _rows(file)
    done, series = (
        _count(rows, tokenizer),
        islice(prompts.series(prompts.CALIBRATION, job.seed), len(rows), None),
    )
    bar = tqdm(desc="Writing chats", total=job.tokens, initial=done, unit="token", disable=not job.progress)
    with shut_down_after(llm.llm_engine), bar:
        while done < job.tokens:
            llm.reset_prefix_cache()  # as in a resumed run: cached and fresh prefixes round differently
            asked: list[tuple[list[int], int]] = []
            expected = done
            while expected < job.tokens and len(asked) < _ROUND:
                prompt = next(series)
                asked.append((prompts.tokens_of(prompt, tokenizer)[longest - context :], prompt.seed))
                expected += len(asked[-1][0]) + 3 * longest // 4
            bar.update(sum(len(tokens) for tokens, _ in asked))
            found = zip(asked, answers(llm, asked, longest, bar.update), strict=True)
            new = [_row(tokenizer.decode(tokens + answer)) for (tokens, _), answer in found]
            if not (added := _count(new, tokenizer)):
                raise ValueError("its tokenizer makes no tokens of what it wrote")
            rows, done = rows + new, done + added
            _save(rows, file)


def _save(rows: list[str], file: Path) -> None:
    with file.with_suffix(".writing").open("w", encoding="utf-8") as new:
        new.write("".join(rows))
        new.flush()
        os.fsync(new.fileno())
    Path(new.name).replace(file)


def _row(text: str) -> str:
    return json.dumps({"text": text}, ensure_ascii=False) + "\n"


def _rows(file: Path) -> list[str]:
    if not file.exists():
        return []
    with file.open(encoding="utf-8", newline="\n") as lines:
        return list(lines)


def _count(rows: list[str], tokenizer: Any) -> int:
    texts = (json.loads(row)["text"] for row in rows)
    return sum(len(tokenizer(text, add_special_tokens=False, verbose=False).input_ids) for text in texts)
