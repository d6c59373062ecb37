"""Times a running engine's prefill and decode, on prompts of random tokens."""

import random
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vllm import LLM, SamplingParams

Clock = Callable[[Callable[[], object]], float]  # makes the call, and returns its seconds


def wall_seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def random_prompts(llm: "LLM", requests: int, length: int) -> list[list[int]]:
    """The same for every engine with this vocabulary."""
    draw, vocabulary = random.Random(length), range(llm.llm_engine.model_config.get_vocab_size())
    return [draw.choices(vocabulary, k=length) for _ in range(requests)]


def greedy(tokens: int, **more: Any) -> "SamplingParams":
    """For exactly this many tokens, and no text."""
    from vllm import SamplingParams

    return SamplingParams(max_tokens=tokens, temperature=0, ignore_eos=True, detokenize=False, **more)


def generate(
    llm: "LLM", prompts: Sequence[list[int]], params: "SamplingParams | Sequence[SamplingParams]"
) -> list[Any]:
    requests: list[Any] = [{"prompt_token_ids": prompt} for prompt in prompts]
    return list(llm.generate(requests, params, use_tqdm=False))


def prefill_tokens_per_s(llm: "LLM", requests: int, length: int, clock: Clock = wall_seconds) -> float:
    return requests * length / _seconds(llm, requests, length, 1, clock)


def decode_ms_per_token(
    llm: "LLM", requests: int, length: int, steps: int, clock: Clock = wall_seconds
) -> float:
    """From a short answer and a long one, whose difference leaves out the prompts and the first steps."""
    short, long = (_seconds(llm, requests, length, 2 + more, clock) for more in (0, steps))
    return 1e3 * (long - short) / steps


def _seconds(llm: "LLM", requests: int, length: int, tokens: int, clock: Clock) -> float:
    prompts, params = random_prompts(llm, requests, length), greedy(tokens)
    return clock(lambda: generate(llm, prompts, params))
