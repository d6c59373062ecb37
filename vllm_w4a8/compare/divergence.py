"""KL divergence and top-token agreement, over the whole vocabulary."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from .texts import Passage

if TYPE_CHECKING:
    from vllm import LLM

Figures = dict[str, Any]


def engine_logprobs(llm: "LLM", passage: Passage) -> Tensor:
    """[scored tokens, vocabulary]. Asking by token id returns an array, not an object for each entry."""
    from vllm import SamplingParams

    vocabulary = np.arange(llm.model_config.get_vocab_size(), dtype=np.int32)
    params = SamplingParams(
        max_tokens=1,
        temperature=0,
        detokenize=False,
        prompt_logprob_token_ids=np.tile(vocabulary, (len(passage.tokens) - passage.context, 1)),
        prompt_logprob_start=passage.context - 1,
    )
    (output,) = llm.generate({"prompt_token_ids": passage.tokens}, params, use_tqdm=False)
    if (logprobs := torch.from_numpy(output.prompt_token_id_logprobs)).isnan().any():
        raise ValueError("the model's output holds NaN")
    return logprobs


def compare(expected: Tensor, actual: Tensor) -> tuple[float, float]:
    """KL(expected || actual) in nats, and the share of equal top tokens, over rows of log-probabilities."""
    chances = expected.exp()
    kl = (expected - actual).mul_(chances).masked_fill_(chances == 0, 0).sum(-1).mean()
    return kl.item(), (expected.argmax(-1) == actual.argmax(-1)).float().mean().item()


def score(llm: "LLM", references: Iterable[tuple[Passage, Path]]) -> Figures:
    """An engine's figures, given each passage with the file of its expected log-probabilities."""
    sizes, kls, agreements = [], [], []
    for passage, path in references:
        kl, agreement = compare(torch.from_numpy(np.load(path)), engine_logprobs(llm, passage))
        sizes.append(len(passage.tokens) - passage.context)
        kls.append(round(kl, 6))
        agreements.append(agreement)
    figures: Figures = {}
    figures["kl"], figures["kl_standard_error"] = mean_and_error(kls, sizes)
    figures["top1_agreement"], figures["top1_standard_error"] = mean_and_error(agreements, sizes)
    return figures | {"kl_by_window": kls, "tokens_by_window": sizes}


def change(figures: Figures, baseline: Figures) -> tuple[float, float]:
    """Of the KL, paired by passage."""
    differences = np.subtract(figures["kl_by_window"], baseline["kl_by_window"])
    return mean_and_error(differences.tolist(), figures["tokens_by_window"])


def mean_and_error(values: list[float], sizes: list[int]) -> tuple[float, float]:
    """The mean over tokens. Its error is over passages, because neighbouring tokens are not independent."""
    shares = np.divide(sizes, sum(sizes))
    mean = shares @ values
    variance = np.square(shares * (values - mean)).sum() * len(values) / (len(values) - 1)
    return round(float(mean), 5), round(float(variance**0.5), 5)
