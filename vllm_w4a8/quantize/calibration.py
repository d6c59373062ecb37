"""Turns calibration data into windows of tokens."""

import warnings
from collections.abc import Generator
from contextlib import closing
from itertools import cycle
from typing import Any

import torch
from torch import Tensor

from ..generation.prompts import Prompt, tokens_of
from .corpus import Corpus

_POOL = 16  # windows are spread over this many times their number, so that they cover many documents
_LEAST_SAMPLES = 8  # where the data do not suffice for those that were asked for
_REQUESTS = ("Go on.", "Write the next part.", "Please continue from where you stopped.")
_FIRST_TOKENS = 1 / 16  # at most, of the tokens in the windows


def read_windows(
    source: str,
    tokenizer: Any,
    samples: int,
    length: int,
    columns: tuple[str, ...] = (),
    split: str = "train",
) -> Tensor:
    """Token ids [samples or fewer, length], as the quantizer takes them from a file, folder or data set."""
    return windows_of(Corpus(str(source), tokenizer, columns, split), samples, length)


def windows_of(corpus: Corpus, samples: int, length: int, as_answers: bool = True) -> Tensor:
    """Documents are packed end to end, so nothing is padded.

    `as_answers`, most windows are the assistant's turn in the model's chat template, if it has one.
    """
    start = prompt_start(corpus.tokenizer)
    width = length - len(start)
    tokens = _pool(corpus, _POOL * samples * width, width)
    available = len(tokens) // width
    if available < (least := min(samples, _LEAST_SAMPLES)):
        raise ValueError(
            f"{corpus.source} has {len(tokens):,} tokens, and {least} samples of {length} need "
            f"{least * width:,}. Give more data, or lower --samples or --length."
        )
    if available < samples:
        warnings.warn(f"{corpus.source} has tokens for only {available} of {samples} samples", stacklevel=1)
        samples = available
    firsts = (index * available // samples * width for index in range(samples))
    openings = _chat_openings(corpus.tokenizer, length) if as_answers else []
    openings.append(start)  # as a completion's prompt
    return torch.tensor(
        [
            (opening + tokens[first : first + width])[:length]
            for opening, first in zip(cycle(openings), firsts)
        ]
    )


def _chat_openings(tokenizer: Any, length: int) -> list[list[int]]:
    """A user's turn and the start of the assistant's, for each request."""
    if not tokenizer.chat_template:
        return []
    openings = [tokens_of(Prompt(request), tokenizer) for request in _REQUESTS]
    if (longest := max(map(len, openings))) > length // 2:
        warnings.warn(
            f"the chat template takes {longest} tokens, over half of --length, so it is left out",
            stacklevel=1,
        )
        return []
    return openings


def first_tokens(windows: Tensor, tokenizer: Any) -> Tensor:
    """The windows' commonest tokens, as sequences [count, 1], unless every prompt begins with the same one.

    A model turns a prompt's first token into the attention sink that all the others lean on, and rounding
    errors can prevent that. The layers see other inputs there than anywhere else, and a window has only one.
    """
    tokens, counts = windows.unique(return_counts=True)
    count = 0 if prompt_start(tokenizer) else int(windows.numel() * _FIRST_TOKENS)
    return tokens[counts.argsort(descending=True, stable=True)[:count], None]


def prompt_start(tokenizer: Any) -> list[int]:
    """What the tokenizer puts before every prompt."""
    start = tokenizer("a").input_ids[:1]
    return start if start == [tokenizer.bos_token_id] else []


def _pool(corpus: Corpus, size: int, least: int) -> list[int]:
    """About `size` tokens. A folder's files share them equally, and large ones take what small ones leave."""
    parts, found = corpus.parts(), {}
    order = sorted(range(len(parts)), key=lambda index: parts[index].size)
    for done, index in enumerate(order):
        share = max(size // (len(parts) - done), least)
        if size >= share:
            tokens = _tokens(parts[index].texts, corpus.tokenizer, share)
            found[index] = tokens if len(parts) == 1 else tokens[:share]
            size -= len(found[index])
    return [token for index in sorted(found) for token in found[index]]


def _tokens(texts: Generator[str | None, None, None], tokenizer: Any, enough: int) -> list[int]:
    """A document that is not blank ends in the end-of-text token."""
    tokens: list[int] = []
    end, begun = tokenizer.eos_token_id, 0
    with closing(texts):
        for text in texts:
            if text is None:
                if (
                    end is not None
                    and len(tokens) > begun
                    and end not in tokens[max(begun, len(tokens) - 2) :]
                ):
                    tokens.append(end)
                begun = len(tokens)
            elif len(tokens) >= enough:
                break
            elif len(tokens) > begun or text.strip():
                tokens += tokenizer(text, add_special_tokens=False, verbose=False).input_ids
    return tokens
