"""The real vLLM engine inside the test's process, on the GPU or in CPU mode."""

from contextlib import contextmanager

import torch
from vllm import LLM, SamplingParams
from vllm.distributed import cleanup_dist_env_and_memory

from vllm_w4a8 import cpu

_DEFAULTS = dict(
    skip_tokenizer_init=True,
    max_model_len=512,
    max_num_seqs=8,
    max_logprobs=-1,
    kv_cache_memory_bytes=64 * 2**20,
    gpu_memory_utilization=0.1,  # the share that must be free at start-up
    enable_prefix_caching=False,
)


@contextmanager
def engine(model, **options):
    """Yield `LLM(model, **options)`, and shut it down so that another can start.

    It runs eagerly unless given a `compilation_config`; `{"mode": 3}` is vLLM's piecewise torch.compile.
    """
    options = _DEFAULTS | dict(enforce_eager="compilation_config" not in options) | options
    # vLLM would trace its sampling helpers anew for each engine, which in CPU mode changes nothing.
    stance = "force_eager" if options["enforce_eager"] and cpu.enabled() else "default"
    llm = None
    try:
        with torch.compiler.set_stance(stance):
            llm = LLM(str(model), **options)
            yield llm
    finally:
        if llm is not None:
            llm.llm_engine.engine_core.shutdown()
        del llm
        torch.compiler.reset()
        cleanup_dist_env_and_memory()


def prompt_logprobs(llm, tokens) -> torch.Tensor:
    """`[len(tokens) - 1, vocab]`: row `i` is the engine's distribution of `tokens[i + 1]`."""
    return batch_prompt_logprobs(llm, [tokens])[0]


def batch_prompt_logprobs(llm, prompts) -> list[torch.Tensor]:
    """`prompt_logprobs` for several prompts, which the engine runs together."""
    params = SamplingParams(max_tokens=1, temperature=0, prompt_logprobs=-1, detokenize=False)
    outputs = llm.generate([{"prompt_token_ids": tokens} for tokens in prompts], params, use_tqdm=False)
    return [logprob_table(output.prompt_logprobs[1:]) for output in outputs]


def logprob_table(rows) -> torch.Tensor:
    """vLLM's log-probabilities for the whole vocabulary, as `[positions, vocab]`."""
    return torch.tensor([[row[token].logprob for token in range(len(row))] for row in rows])


def generate(llm, prompts, max_tokens=8, **sampling) -> list[list[int]]:
    """The tokens that follow each prompt of token ids: greedy, unless `sampling` says otherwise."""
    params = SamplingParams(max_tokens=max_tokens, **(dict(temperature=0, ignore_eos=True) | sampling))
    outputs = llm.generate([{"prompt_token_ids": tokens} for tokens in prompts], params, use_tqdm=False)
    return [list(output.outputs[0].token_ids) for output in outputs]


def decoded_logprobs(llm, prompts, new_tokens=4) -> list[torch.Tensor]:
    """`batch_prompt_logprobs`, followed by the rows of a greedy continuation, which take the decode path."""
    params = SamplingParams(
        max_tokens=new_tokens,
        temperature=0,
        ignore_eos=True,
        prompt_logprobs=-1,
        logprobs=-1,
        detokenize=False,
    )
    outputs = llm.generate([{"prompt_token_ids": tokens} for tokens in prompts], params, use_tqdm=False)
    return [logprob_table([*output.prompt_logprobs[1:], *output.outputs[0].logprobs]) for output in outputs]
