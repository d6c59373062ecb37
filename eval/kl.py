"""How far quantization moves a model's next-token distributions: the KL divergence from float32.

    python -m eval.kl MODEL TEXT_FILE_OR_DATASET [--tokens N] [--variants NAME ...] [--output FILE]

transformers computes the float32 distributions. Every variant runs in vLLM's engine, at the checkpoint's
own 16-bit type, and is compared over the whole vocabulary. See docs/accuracy.md.
"""

import argparse
import hashlib
import io
import json
import statistics
import tempfile
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from vllm_w4a8.quantize.corpus import Corpus

from .variants import HELP, ON_LOAD, engine, parse_variants, prepare_process

if TYPE_CHECKING:
    from vllm import LLM

_CHARACTERS_A_TOKEN, _SPARE_CHARACTERS = 32, 2**16  # far more than the scored tokens take


@dataclass(frozen=True)
class Reference:
    """Windows of tokens, and for each the file of its float32 distributions."""

    windows: list[list[int]]
    files: list[Path]


def read_tokens(source: str, tokenizer: Any, count: int, columns: tuple[str, ...], split: str) -> list[int]:
    """The first tokens of the data, read as the quantizer reads it, with a blank line between documents."""
    corpus, text, gap = Corpus(source, tokenizer, columns, split), io.StringIO(), ""
    try:
        for piece in (piece for part in corpus.parts() for piece in part.texts):
            text.write(gap + (piece or ""))
            gap = "\n\n" if piece is None else ""
            if text.tell() > _SPARE_CHARACTERS + _CHARACTERS_A_TOKEN * count:
                break
    except (OSError, ValueError) as error:
        raise SystemExit(str(error)) from error
    whole, start = text.getvalue(), tokenizer.bos_token
    templated = bool(start and whole.startswith(start) and corpus.has_rows)
    return tokenizer(whole, add_special_tokens=not templated, verbose=False).input_ids


def cut_windows(tokens: list[int], scored: int, window: int) -> list[list[int]]:
    """Consecutive prompts that score `window` tokens each. A prompt's first token is only context."""
    if window < 1 or scored % window or scored < 2 * window:
        raise SystemExit(f"--tokens ({scored}) must be two or more whole windows of {window}")
    if len(tokens) <= scored:
        raise SystemExit(f"the text has {len(tokens)} tokens, too few to score {scored}")
    return [tokens[start : start + window + 1] for start in range(0, scored, window)]


@torch.no_grad()
def float32_logprobs(model: str, windows: list[list[int]], folder: Path) -> list[Path]:
    """For each window, a file of `[tokens - 1, vocab]`: row `i` is the distribution of token `i + 1`.

    Files that an earlier run left in `folder`, for the same model name and tokens, are used again.
    """
    from transformers import AutoModelForCausalLM

    folder.mkdir(parents=True, exist_ok=True)
    paths = [folder / f"{hashlib.sha256(repr((model, w)).encode()).hexdigest()}.npy" for w in windows]
    if missing := {path: window for path, window in zip(paths, windows, strict=True) if not path.exists()}:
        network = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).eval()
        for path, window in missing.items():
            np.save(folder / "writing.npy", network(torch.tensor([window[:-1]])).logits[0].log_softmax(-1))
            (folder / "writing.npy").replace(path)
    return paths


def engine_logprobs(llm: "LLM", window: list[int]) -> Tensor:
    """The same table from the engine. Asking by token id returns an array, not an object for each entry."""
    from vllm import SamplingParams

    vocabulary = np.arange(llm.model_config.get_vocab_size(), dtype=np.int32)
    wanted = np.tile(vocabulary, (len(window) - 1, 1))
    params = SamplingParams(max_tokens=1, temperature=0, detokenize=False, prompt_logprob_token_ids=wanted)
    (output,) = llm.generate({"prompt_token_ids": window}, params, use_tqdm=False)
    return torch.from_numpy(output.prompt_token_id_logprobs)


def compare(expected: Tensor, actual: Tensor) -> tuple[float, float]:
    """KL(expected || actual) in nats, and the share of equal top tokens, over rows of log-probabilities."""
    kl = (expected.exp() * (expected - actual)).sum(-1).mean()
    return kl.item(), (expected.argmax(-1) == actual.argmax(-1)).float().mean().item()


def standard_error(values: list[float]) -> float:
    return statistics.stdev(values) / len(values) ** 0.5


def score(llm: "LLM", reference: Reference) -> dict[str, Any]:
    """One variant's figures. The error is over windows, because neighbouring tokens are not independent."""
    kls, agreements = [], []
    for window, path in zip(reference.windows, reference.files, strict=True):
        kl, agreement = compare(torch.from_numpy(np.load(path)), engine_logprobs(llm, window))
        kls.append(kl)
        agreements.append(agreement)
    return {
        "kl": round(statistics.mean(kls), 5),
        "kl_standard_error": round(standard_error(kls), 5),
        "top1_agreement": round(statistics.mean(agreements), 5),
        "top1_standard_error": round(standard_error(agreements), 5),
        "kl_by_window": [round(kl, 5) for kl in kls],
    }


def describe(name: str, rows: dict[str, dict[str, Any]]) -> str:
    """A variant's line. If its weights were scored alone, the paired difference is the activations' cost."""
    row, (checkpoint, colon, mode) = rows[name], name.rpartition(":")
    text = f"{name:24} KL {row['kl']:.4f} ± {row['kl_standard_error']:.4f}"
    text += f"   same top token {row['top1_agreement']:.1%} ± {row['top1_standard_error']:.1%}"
    if mode in ("int8", "fp8", "static") and (weights := rows.get(f"{checkpoint}{colon}weights-only")):
        extra = [a - b for a, b in zip(row["kl_by_window"], weights["kl_by_window"], strict=True)]
        text += f"   weights {weights['kl']:.4f}, activations {statistics.mean(extra):+.4f}"
        text += f" ± {standard_error(extra):.4f}"
    return text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="an unquantized checkpoint: a folder or a hub name")
    parser.add_argument("text", help="a file, folder or hub data set, as the quantizer's --calibration")
    parser.add_argument("--columns", nargs="+", default=(), metavar="NAME", help="to read from each row")
    parser.add_argument("--split", default="test", help="of a data set (default: %(default)s)")
    parser.add_argument("--tokens", type=int, default=8000, help="to score (default: %(default)s)")
    parser.add_argument("--window", type=int, default=500, help="tokens in a prompt (default: %(default)s)")
    parser.add_argument("--variants", nargs="+", default=list(ON_LOAD), metavar="NAME", help=HELP)
    parser.add_argument("--cache", type=Path, help="a folder that keeps what later runs can use again")
    parser.add_argument("--output", type=Path, help="a JSON file, rewritten after each variant")


def prepare(arguments: argparse.Namespace, folder: Path) -> tuple[dict[str, Any], Reference]:
    """The result with no variant in it yet, and what to compare with, kept in `folder`."""
    device = prepare_process()
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    tokens = read_tokens(
        arguments.text, tokenizer, arguments.tokens, tuple(arguments.columns), arguments.split
    )
    windows = cut_windows(tokens, arguments.tokens, arguments.window)
    result = {
        "model": arguments.model,
        "text": Path(arguments.text).name if Path(arguments.text).is_file() else arguments.text,
        "tokens": arguments.tokens,
        "window": arguments.window,
        "device": device,
        "versions": {name: version(name) for name in ("vllm-w4a8", "vllm", "torch", "transformers")},
        "variants": {},
    }
    return result, Reference(windows, float32_logprobs(arguments.model, windows, folder))


def save(result: dict[str, Any], output: Path | None) -> None:
    if output:
        output.write_text(json.dumps(result, indent=1) + "\n")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add_arguments(parser)
    arguments = parser.parse_args(argv)
    variants = parse_variants(arguments.variants)

    def start(path: str, **settings: Any) -> "LLM":
        from vllm import LLM

        return LLM(
            path,
            max_model_len=arguments.window + 2,
            max_num_seqs=1,
            kv_cache_memory_bytes=2**30,
            gpu_memory_utilization=0.1,  # the share that must be free at start-up
            enable_prefix_caching=False,
            **settings,
        )

    with tempfile.TemporaryDirectory() as scratch:
        result, reference = prepare(arguments, arguments.cache or Path(scratch))
        for name, variant in variants.items():
            with engine(arguments.model, variant, start) as llm:
                result["variants"][name] = score(llm, reference)
            del llm
            print(describe(name, result["variants"]), flush=True)
            save(result, arguments.output)


if __name__ == "__main__":
    main()
