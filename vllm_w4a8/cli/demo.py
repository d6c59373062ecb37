"""Load a model at W4A8, and print its answer to one question, the memory saved and the speed."""

import argparse
import os
import time
from typing import TYPE_CHECKING, Any

from .. import cpu
from ..offline.engine import keep_in_process, shut_down_after

if TYPE_CHECKING:
    from vllm import LLM

    from ..report import Report

_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
_PROMPT = "In two sentences, why is the sky blue?"
_CONTEXT_TOKENS, _ANSWER_TOKENS = 1024, 128


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", nargs="?", default=_MODEL, help="folder or hub name (default: %(default)s)")
    parser.add_argument("--prompt", default=_PROMPT, help="the question (default: %(default)r)")


def run(arguments: argparse.Namespace) -> None:
    if not arguments.prompt.strip():
        raise ValueError("the prompt is empty")
    device = _choose_device()
    print(f"Loading {arguments.model} on {device}. A first run can take a few minutes.", flush=True)
    keep_in_process()
    from vllm import LLM

    from ..errors import NAME
    from ..report import report

    llm = LLM(
        arguments.model,
        quantization=NAME,  # type: ignore[arg-type]  # vLLM's type lists only its own methods
        max_model_len=_CONTEXT_TOKENS,
        max_num_seqs=1,
        kv_cache_memory_bytes=2**30,
        gpu_memory_utilization=0.1,  # the share that must be free at start-up
    )
    with shut_down_after(llm.llm_engine):
        (summary,) = llm.apply_model(report)
        print(f"\n{summary}\n\n> {arguments.prompt}", flush=True)
        _ask(llm, arguments.prompt, 2)  # warms up, and leaves the prompt in the prefix cache
        answer, tokens, seconds = _ask(llm, arguments.prompt, _ANSWER_TOKENS)
    print(f"{answer.strip()}\n\nMemory: {_describe_memory(summary)}")
    print(f"Speed:  {tokens / seconds:.1f} tokens/s on {device} (one request, {tokens} tokens)")


def _choose_device() -> str:
    """Name the device. Only the demo turns CPU mode on by itself, and not against `W4A8_CPU=0`."""
    if cpu.enabled():
        return "the CPU"
    import torch

    if torch.cuda.is_available():
        return torch.cuda.get_device_name()
    if os.environ.get(cpu.SWITCH):
        raise ValueError(f"PyTorch finds no GPU, and {cpu.SWITCH}=0 rules out the CPU")
    print(f"PyTorch finds no GPU, so the demo sets {cpu.SWITCH}=1: the same arithmetic, far slower.")
    os.environ[cpu.SWITCH] = "1"
    return "the CPU"


def _ask(llm: "LLM", prompt: str, max_tokens: int) -> tuple[str, int, float]:
    """The greedy answer, its length in tokens, and the seconds that it took."""
    from vllm import SamplingParams

    params = SamplingParams(temperature=0, max_tokens=max_tokens)
    start = time.perf_counter()
    if getattr(llm.get_tokenizer(), "chat_template", None):
        messages: list[Any] = [{"role": "user", "content": prompt}]
        (output,) = llm.chat(messages, params, use_tqdm=False)
    else:
        (output,) = llm.generate(prompt, params, use_tqdm=False)
    return output.outputs[0].text, len(output.outputs[0].token_ids), time.perf_counter() - start


def _describe_memory(summary: "Report") -> str:
    saved = summary.bytes_unquantized - summary.bytes_packed
    text = f"{saved / 2**30:.2f} GiB saved, {saved / summary.bytes_unquantized:.0%} of the 16-bit weights"
    if cpu.enabled():
        text += (
            f", on a GPU. CPU mode keeps each in a whole byte: {summary.bytes_held / 2**30:.2f} GiB in all"
        )
    return text
