"""The passages on which models are compared."""

import io
from itertools import islice
from typing import Any, NamedTuple

from ..generation import prompts
from ..quantize.corpus import Corpus

_CHARACTERS_A_TOKEN, _SPARE_CHARACTERS = 32, 2**16  # far more than the scored tokens take


class Passage(NamedTuple):
    tokens: list[int]
    context: int = 1  # tokens at its start that are not scored


def read_tokens(source: str, tokenizer: Any, count: int, columns: tuple[str, ...], split: str) -> list[int]:
    """The first tokens of the data, read as the quantizer reads it, with a blank line between documents."""
    corpus, text, gap = Corpus(source, tokenizer, columns, split), io.StringIO(), ""
    for piece in (piece for part in corpus.parts() for piece in part.texts):
        text.write(gap + (piece or ""))
        gap = "\n\n" if piece is None else ""
        if text.tell() > _SPARE_CHARACTERS + _CHARACTERS_A_TOKEN * count:
            break
    whole, start = text.getvalue(), tokenizer.bos_token
    templated = bool(start and whole.startswith(start) and corpus.has_rows)
    return tokenizer(whole, add_special_tokens=not templated, verbose=False).input_ids


def cut_windows(tokens: list[int], scored: int, window: int, start: list[int] | None = None) -> list[Passage]:
    """Consecutive prompts that score `window` tokens each, or as many as there are, up to `scored`.

    A prompt's first token is only context. It is `start`, for a tokenizer that opens every prompt so.
    """
    if len(tokens) <= window + 1:
        raise ValueError(
            f"it has {len(tokens)} tokens, and error bars need more than one --window of {window}"
        )
    tokens = tokens[: scored + 1]
    firsts = range(0, len(tokens) - 1, window)
    return [Passage((start or [tokens[first]]) + tokens[first + 1 : first + window + 1]) for first in firsts]


def questions(tokenizer: Any, scored: int, window: int) -> list[tuple[list[int], int]]:
    """Prompts and their seeds: enough, if the answers fill half a window."""
    asked = islice(prompts.series(prompts.COMPARISON, 0), -(-2 * scored // window))
    return [(prompts.tokens_of(prompt, tokenizer), prompt.seed) for prompt in asked]


def chats(asked: list[list[int]], answers: list[list[int]], scored: int) -> list[Passage]:
    """The first of them, up to `scored` tokens of answers."""
    passages = []
    for prompt, answer in zip(asked, answers, strict=True):
        if kept := answer[:scored]:
            passages.append(Passage(prompt + kept, len(prompt)))
            scored -= len(kept)
    return passages
