"""How far quantization moves a model's next-token distributions: the KL divergence from float32.

    python -m eval.kl MODEL TEXT_FILE_OR_DATASET [--tokens N] [--variants NAME ...] [--output FILE]

transformers computes the float32 distributions. Every variant runs in vLLM's engine, at the checkpoint's
own 16-bit type, and is compared over the whole vocabulary. See docs/accuracy.md.
"""

import argparse
import json
import tempfile
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from vllm_w4a8.compare import cache, divergence
from vllm_w4a8.compare.texts import Passage, cut_windows, read_tokens

from .variants import HELP, ON_LOAD, engine, parse_variants, prepare_process

if TYPE_CHECKING:
    from vllm import LLM

Reference = list[tuple[Passage, Path]]  # with the file of its float32 distributions


def read_windows(arguments: argparse.Namespace, tokenizer: Any) -> list[Passage]:
    """Exactly as many tokens as were asked for, so that runs compare."""
    scored, window = arguments.tokens, arguments.window
    if window < 1 or scored % window or scored < 2 * window:
        raise SystemExit(f"--tokens ({scored}) must be two or more whole windows of {window}")
    try:
        tokens = read_tokens(arguments.text, tokenizer, scored, tuple(arguments.columns), arguments.split)
    except (OSError, ValueError) as error:
        raise SystemExit(str(error)) from error
    if len(tokens) <= scored:
        raise SystemExit(f"the text has {len(tokens)} tokens, too few to score {scored}")
    return cut_windows(tokens, scored, window)


@torch.no_grad()
def float32_logprobs(model: str, windows: list[Passage], folder: Path) -> Reference:
    """Files that an earlier run left in `folder`, for the same model name and tokens, are used again."""
    from transformers import AutoModelForCausalLM

    folder.mkdir(parents=True, exist_ok=True)
    reference = [(window, cache.file_for(folder, model, window).with_suffix(".npy")) for window in windows]
    if missing := [(window, path) for window, path in reference if not path.exists()]:
        network = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).eval()
        for window, path in missing:
            cache.save(path, network(torch.tensor([window.tokens[:-1]])).logits[0].log_softmax(-1))
    return reference


def describe(name: str, rows: dict[str, dict[str, Any]]) -> str:
    """A variant's line. If its weights were scored alone, the paired difference is the activations' cost."""
    row, (checkpoint, colon, mode) = rows[name], name.rpartition(":")
    text = f"{name:24} KL {row['kl']:.4f} ± {row['kl_standard_error']:.4f}"
    text += f"   same top token {row['top1_agreement']:.1%} ± {row['top1_standard_error']:.1%}"
    if mode in ("int8", "fp8", "static") and (weights := rows.get(f"{checkpoint}{colon}weights-only")):
        extra, error = divergence.change(row, weights)
        text += f"   weights {weights['kl']:.4f}, activations {extra:+.4f} ± {error:.4f}"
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

    windows = read_windows(arguments, AutoTokenizer.from_pretrained(arguments.model))
    result = {
        "model": arguments.model,
        "text": Path(arguments.text).name if Path(arguments.text).is_file() else arguments.text,
        "tokens": arguments.tokens,
        "window": arguments.window,
        "device": device,
        "versions": {name: version(name) for name in ("vllm-w4a8", "vllm", "torch", "transformers")},
        "variants": {},
    }
    return result, float32_logprobs(arguments.model, windows, folder)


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
                result["variants"][name] = divergence.score(llm, reference)
            del llm
            print(describe(name, result["variants"]), flush=True)
            save(result, arguments.output)


if __name__ == "__main__":
    main()
