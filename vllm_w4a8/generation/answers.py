"""Has an engine answer prompts."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vllm import LLM

_TEMPERATURE = 0.8


def answers(
    llm: "LLM", prompts: Sequence[tuple[list[int], int]], longest: int, advance: Callable[[int], object]
) -> list[list[int]]:
    """The tokens that follow each prompt, sampled with its seed. `advance` hears of new ones as they come."""
    from vllm import RequestOutput, SamplingParams
    from vllm.sampling_params import RequestOutputKind

    engine, found = llm.llm_engine, {str(index): list[int]() for index in range(len(prompts))}
    for name, (tokens, seed) in zip(found, prompts, strict=True):
        params = SamplingParams(
            temperature=_TEMPERATURE,
            seed=seed,
            max_tokens=longest,
            detokenize=False,
            output_kind=RequestOutputKind.DELTA,
        )
        engine.add_request(name, {"prompt_token_ids": tokens}, params)
    while engine.has_unfinished_requests():
        for output in engine.step():
            assert isinstance(output, RequestOutput)
            found[output.request_id] += (new := output.outputs[0].token_ids)
            advance(len(new))
    return list(found.values())
