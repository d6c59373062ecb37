"""CPU mode's speed with `w4a8_moe` and without it, in tokens for each second of one core's time.

    python eval/cpu_speed.py MODEL [--output FILE]

Both engines are loaded and take turns, so other work on the machine affects them alike. See docs/cpu.md.
"""

import argparse
import json
import os
import random
import statistics
import time
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vllm import LLM

ROUNDS = 3


@dataclass(frozen=True)
class Workload:
    requests: int
    prompt_tokens: int
    new_tokens: int
    prompt_logprobs: int | None = None


WORKLOADS = {
    "score": Workload(requests=1, prompt_tokens=512, new_tokens=1, prompt_logprobs=1),  # as lm-eval asks
    "generate-1": Workload(requests=1, prompt_tokens=1, new_tokens=16),
    "generate-16": Workload(requests=16, prompt_tokens=1, new_tokens=8),
}


def tokens_per_second(llm: "LLM", work: Workload, seed: int) -> float:
    """Counts the tokens that pass through the model. Random prompts spread them over the experts."""
    from vllm import SamplingParams

    vocabulary, generator = range(llm.model_config.get_vocab_size()), random.Random(seed)
    prompts = [generator.choices(vocabulary, k=work.prompt_tokens) for _ in range(work.requests)]
    params = SamplingParams(
        temperature=0, ignore_eos=True, max_tokens=work.new_tokens, prompt_logprobs=work.prompt_logprobs
    )
    start = time.process_time()
    llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params, use_tqdm=False)
    return work.requests * (work.prompt_tokens + work.new_tokens - 1) / (time.process_time() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="an unquantized checkpoint: a folder or a hub name")
    parser.add_argument("--output", type=Path, help="a JSON file")
    arguments = parser.parse_args()
    # One thread, because idle threads spin and would count as work.
    os.environ.update(W4A8_CPU="1", OMP_NUM_THREADS="1", VLLM_ENABLE_V1_MULTIPROCESSING="0")
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    from vllm import LLM

    engines = {
        method or "unquantized": LLM(
            arguments.model, quantization=method, max_model_len=1024, enable_prefix_caching=False
        )
        for method in (None, "w4a8_moe")
    }
    speeds: dict[str, dict[str, list[float]]] = {}
    for name, work in WORKLOADS.items():
        rounds = [
            [tokens_per_second(llm, work, seed) for llm in engines.values()] for seed in range(ROUNDS + 1)
        ]
        timed = list(zip(*rounds[1:], strict=True))  # the first round warms up
        speeds[name] = {
            key: [round(speed, 2) for speed in row] for key, row in zip(engines, timed, strict=True)
        }
        stock, ours = map(statistics.median, timed)
        print(
            f"{name:12} unquantized {stock:6.1f}   w4a8_moe {ours:6.1f}   ratio {ours / stock:.2f}",
            flush=True,
        )
    if arguments.output:
        result = {"model": arguments.model, "tokens_per_cpu_second": speeds}
        arguments.output.write_text(json.dumps(result, indent=1) + "\n")


if __name__ == "__main__":
    main()
