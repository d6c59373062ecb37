"""How far quantization moves a model's next-token distributions: the KL divergence from float32.

    python eval/kl.py MODEL TEXT_FILE_OR_DATASET [--tokens N] [--variants NAME ...] [--output FILE]

transformers computes the float32 distributions. Every variant runs in vLLM's engine, at the checkpoint's
own 16-bit type, and is compared over the whole vocabulary. See docs/accuracy.md.
"""

import argparse
import gc
import json
import os
import statistics
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

if TYPE_CHECKING:
    from vllm import LLM


@dataclass(frozen=True)
class Variant:
    """The plugin's options, or None for stock vLLM. `weights_only` keeps activations at 16 bits."""

    options: dict[str, Any] | None = field(default_factory=dict)
    weights_only: bool = False


VARIANTS = {
    "int8": Variant(),
    "weights-only": Variant(weights_only=True),
    "fp8": Variant({"activations": "fp8"}),
    "int8-attention4": Variant({"attention_bits": 4}),
    "fp8-attention4": Variant({"activations": "fp8", "attention_bits": 4}),
    "unquantized": Variant(None),
}


def read_text(source: str, split: str) -> str:
    """A file's contents, or the `text` column of a hub data set given as `NAME` or `NAME:CONFIG`."""
    if Path(source).is_file():
        return Path(source).read_text(encoding="utf-8")
    import datasets

    name, _, config = source.partition(":")
    try:
        rows = datasets.load_dataset(name, config or None, split=split)
    except (OSError, ValueError) as error:
        raise SystemExit(f"{source} is not a file, and it did not load as a data set: {error}") from error
    if "text" not in rows.column_names:
        raise SystemExit(f"{source} has no 'text' column, only {rows.column_names}")
    return "\n\n".join(rows["text"])


def cut_windows(tokens: list[int], scored: int, window: int) -> list[list[int]]:
    """Consecutive prompts that score `window` tokens each. A prompt's first token is only context."""
    if window < 1 or scored % window or scored < 2 * window:
        raise SystemExit(f"--tokens ({scored}) must be two or more whole windows of {window}")
    if len(tokens) <= scored:
        raise SystemExit(f"the text has {len(tokens)} tokens, too few to score {scored}")
    return [tokens[start : start + window + 1] for start in range(0, scored, window)]


@torch.no_grad()
def float32_logprobs(model: str, windows: list[list[int]]) -> list[Tensor]:
    """For each window, `[tokens - 1, vocab]`: row `i` is the distribution of token `i + 1`."""
    from transformers import AutoModelForCausalLM

    network = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).eval()
    return [network(torch.tensor([window[:-1]])).logits[0].log_softmax(-1) for window in windows]


def engine_logprobs(llm: "LLM", window: list[int]) -> Tensor:
    """The same table from the engine. Asking by token id returns an array, not an object for each entry."""
    from vllm import SamplingParams

    vocabulary = np.arange(llm.model_config.get_vocab_size(), dtype=np.int32)
    wanted = np.tile(vocabulary, (len(window) - 1, 1))
    params = SamplingParams(max_tokens=1, temperature=0, detokenize=False, prompt_logprob_token_ids=wanted)
    (output,) = llm.generate({"prompt_token_ids": window}, params, use_tqdm=False)
    return torch.from_numpy(output.prompt_token_id_logprobs)


@torch.no_grad()
def round_weights(model: nn.Module, options: dict[str, Any]) -> None:
    """Give an unquantized vLLM model the weights that the plugin would round it to."""
    from vllm.model_executor.layers.fused_moe import RoutedExperts
    from vllm.model_executor.layers.linear import LinearBase

    from vllm_w4a8.checkpoints.scheme import Kind, Site
    from vllm_w4a8.checkpoints.unquantized import UnquantizedReader
    from vllm_w4a8.options import Options
    from vllm_w4a8.sites import kind_of

    layers = {n: layer for n, layer in model.named_modules() if isinstance(layer, LinearBase | RoutedExperts)}
    is_moe = any(isinstance(layer, RoutedExperts) for layer in layers.values())
    for name, layer in layers.items():
        site = Site(name, kind_of(layer, name), (name,), is_moe)
        scheme = None if site.kind is Kind.ROUTER else UnquantizedReader().scheme(site, Options(**options))
        if scheme is not None:
            for weight in (
                (*layer.w13_weight, *layer.w2_weight) if site.kind is Kind.EXPERTS else (layer.weight,)
            ):
                weight.copy_(scheme.quantize(weight).dequantize())


@contextmanager
def engine(model: str, variant: Variant, length: int) -> Iterator["LLM"]:
    """The engine for one variant, shut down afterwards so that the next can start."""
    from vllm import LLM
    from vllm.distributed import cleanup_dist_env_and_memory

    settings: dict[str, Any] = {}
    if variant.options is not None and not variant.weights_only:
        settings = {"quantization": "w4a8_moe", "additional_config": {"w4a8_moe": variant.options}}
    llm = LLM(
        model,
        max_model_len=length + 1,
        max_num_seqs=1,
        max_logprobs=-1,
        kv_cache_memory_bytes=2**30,
        gpu_memory_utilization=0.1,  # the share that must be free at start-up
        enable_prefix_caching=False,
        enforce_eager=True,
        use_tqdm_on_load=False,
        **settings,
    )
    try:
        if variant.weights_only:
            llm.apply_model(lambda network: round_weights(network, variant.options))
        yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()
        cleanup_dist_env_and_memory()


def compare(expected: Tensor, actual: Tensor) -> tuple[float, float]:
    """KL(expected || actual) in nats, and the share of equal top tokens, over rows of log-probabilities."""
    kl = (expected.exp() * (expected - actual)).sum(-1).mean()
    return kl.item(), (expected.argmax(-1) == actual.argmax(-1)).float().mean().item()


def score(model: str, variant: Variant, windows: list[list[int]], expected: list[Tensor]) -> dict[str, Any]:
    """One variant's figures. The error is over windows, because neighbouring tokens are not independent."""
    with engine(model, variant, len(windows[0])) as llm:
        rows = [compare(table, engine_logprobs(llm, w)) for w, table in zip(windows, expected, strict=True)]
    kls, agreements = zip(*rows, strict=True)
    return {
        "kl": round(statistics.mean(kls), 5),
        "kl_standard_error": round(statistics.stdev(kls) / len(kls) ** 0.5, 5),
        "top1_agreement": round(statistics.mean(agreements), 5),
        "kl_by_window": [round(kl, 5) for kl in kls],
    }


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="an unquantized checkpoint: a folder or a hub name")
    parser.add_argument("text", help="a text file, or a hub data set as NAME or NAME:CONFIG")
    parser.add_argument("--split", default="test", help="of a data set (default: %(default)s)")
    parser.add_argument("--tokens", type=int, default=8000, help="to score (default: %(default)s)")
    parser.add_argument("--window", type=int, default=500, help="tokens in a prompt (default: %(default)s)")
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    parser.add_argument("--output", type=Path, help="a JSON file, rewritten after each variant")
    return parser.parse_args(argv)


def main(argv: list[str] | None = None) -> None:
    arguments = parse_arguments(argv)
    text = read_text(arguments.text, arguments.split)
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # `round_weights` runs in this process
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
    from transformers import AutoTokenizer
    from vllm.platforms import current_platform

    if not current_platform.device_type:
        raise SystemExit("vLLM found no GPU. Set W4A8_CPU=1 to run on the CPU.")
    tokens = AutoTokenizer.from_pretrained(arguments.model)(text, verbose=False).input_ids
    windows = cut_windows(tokens, arguments.tokens, arguments.window)
    expected = float32_logprobs(arguments.model, windows)
    result = {
        "model": arguments.model,
        "text": Path(arguments.text).name if Path(arguments.text).is_file() else arguments.text,
        "tokens": arguments.tokens,
        "window": arguments.window,
        "device": current_platform.get_device_name(),
        "versions": {name: version(name) for name in ("vllm-w4a8", "vllm", "torch", "transformers")},
        "variants": {},
    }
    for name in arguments.variants:
        gc.collect()  # the model before this one
        row = result["variants"][name] = score(arguments.model, VARIANTS[name], windows, expected)
        print(
            f"{name:16} KL {row['kl']:.4f} ± {row['kl_standard_error']:.4f}   "
            f"same top token {row['top1_agreement']:.1%}",
            flush=True,
        )
        if arguments.output:
            arguments.output.write_text(json.dumps(result, indent=1) + "\n")


if __name__ == "__main__":
    main()
