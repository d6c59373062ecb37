"""What one lasting outlier channel does to a W4A16 checkpoint's perplexity, by default and under INT8.

    python -m eval.outliers MODEL TEXT_FILE [--tokens N] [--factors N ...] [--output FILE]

MODEL is a dense float model with Llama's tensor names. A factor is moved between one channel's producer and
its readers in every layer, which leaves the float function as it was. Then all projections are rounded.
"""

import argparse
import json
import math
import re
import tempfile
from collections import Counter
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from safetensors.torch import save_file

from vllm_w4a8.compare.texts import cut_windows
from vllm_w4a8.quantize.grids import Int4

from .kl import save
from .variants import Variant, engine, prepare_process

if TYPE_CHECKING:
    from vllm import LLM

CHANNEL, GROUP_SIZE, WINDOW = 7, 64, 500
# The tensors that make the channel, and those that read it.
PLACES = {"norm": (r"_layernorm\.", r"\.([qkv]|gate|up)_proj\."), "intermediate": (r"up_proj", r"down_proj")}
VARIANTS = {"16 bits": None, "default": {}, "int8": {"activations": "int8"}}


def write_w4a16(model: Any, folder: Path, place: str | None, factor: int) -> None:
    """In compressed-tensors' format."""
    stored, grid = {}, Int4(GROUP_SIZE, model.dtype)
    for name, parameter in model.named_parameters():
        tensor = parameter.detach().to(torch.float32, copy=True)
        if place and re.search(PLACES[place][0], name):
            tensor[CHANNEL] *= factor
        elif place and re.search(PLACES[place][1], name) and tensor.ndim == 2:
            tensor[:, CHANNEL] /= factor
        if name.endswith("_proj.weight"):
            scales = grid.search(tensor[None], torch.ones(1, tensor.shape[1]))
            steps = grid.nearest(tensor / scales.groups.repeat_interleave(GROUP_SIZE, -1))
            module = name.removesuffix("weight")
            stored |= {module + leaf: t[0].contiguous() for leaf, t in grid.store(steps, scales).items()}
        else:
            stored[name] = tensor.to(parameter.dtype)
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    weights = dict(num_bits=4, type="int", symmetric=True, strategy="group", group_size=GROUP_SIZE)
    quantization = dict(
        quant_method="compressed-tensors",
        format="pack-quantized",
        config_groups={"group_0": dict(targets=["Linear"], weights=weights)},
        ignore=["lm_head"],
    )
    config = json.loads(model.config.to_json_string()) | {"quantization_config": quantization}
    (folder / "config.json").write_text(json.dumps(config))


def start(path: str, **settings: Any) -> "LLM":
    from vllm import LLM

    small: dict[str, Any] = dict(max_num_seqs=1, kv_cache_memory_bytes=2**28, gpu_memory_utilization=0.1)
    return LLM(path, skip_tokenizer_init=True, max_model_len=WINDOW + 2, **small, **settings)


def perplexity(llm: "LLM", windows: list[list[int]]) -> float:
    from vllm import SamplingParams

    params, total = SamplingParams(max_tokens=1, prompt_logprobs=0, detokenize=False), 0.0
    for window in windows:
        (output,) = llm.generate({"prompt_token_ids": window}, params, use_tqdm=False)
        rows: Any = output.prompt_logprobs
        total -= sum(row[token].logprob for row, token in zip(rows[1:], window[1:], strict=True))
    return math.exp(total / (WINDOW * len(windows)))


def measure(model: str, checkpoint: Path, windows: list[list[int]]) -> dict[str, Any]:
    from vllm_w4a8.report import report

    row: dict[str, Any] = {"perplexity": {}}
    for name, options in VARIANTS.items():
        with engine(model, Variant(options, options is None, checkpoint), start) as llm:
            row["perplexity"][name] = round(perplexity(llm, windows), 3)
            if options == {}:
                row["layers"] = Counter(guard.remedy for guard in llm.apply_model(report)[0].outliers)
        del llm
    return row


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="an unquantized checkpoint: a folder or a hub name")
    parser.add_argument("text", type=Path)
    parser.add_argument("--tokens", type=int, default=1000, help="to score (default: %(default)s)")
    parser.add_argument("--factors", type=int, nargs="+", default=[100, 1000])
    parser.add_argument("--output", type=Path, help="a JSON file, rewritten after each case")
    arguments = parser.parse_args(argv)
    device = prepare_process()
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokens = AutoTokenizer.from_pretrained(arguments.model)(
        arguments.text.read_text(), verbose=False
    ).input_ids
    windows = [window.tokens for window in cut_windows(tokens, arguments.tokens, WINDOW)]
    network = AutoModelForCausalLM.from_pretrained(arguments.model)
    network.config.architectures = [type(network).__name__]
    result = {
        "model": arguments.model,
        "text": arguments.text.name,
        "tokens": arguments.tokens,
        "device": device,
        "versions": {name: version(name) for name in ("vllm-w4a8", "vllm", "torch", "transformers")},
        "cases": [],
    }
    for place, factor in [*((place, factor) for place in PLACES for factor in arguments.factors), (None, 1)]:
        with tempfile.TemporaryDirectory() as folder:
            write_w4a16(network, Path(folder), place, factor)
            row = {"place": place, "factor": factor} | measure(arguments.model, Path(folder), windows)
        result["cases"].append(row)
        print(json.dumps(row), flush=True)
        save(result, arguments.output)


if __name__ == "__main__":
    main()
