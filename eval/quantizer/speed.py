"""Seconds and GPU memory for one layer of Qwen3-30B-A3B's shape: our quantizer beside llm-compressor's.

    python -m eval.quantizer.speed PEER_PYTHON [--output FILE]

Each tool quantizes the same generated model of four layers, in a process of its own. A layer's time is the
mean of the second and third, from one's start to the next's, so it leaves out start-up and compilation.
Ours has its default settings, and the peer gets the same tokens, group size and zero points.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast, Qwen3MoeConfig

from vllm_w4a8.quantize.calibration import read_windows
from vllm_w4a8.quantize.target import REPORT

_VOCABULARY, _LAYERS = 8192, 4
_OUR_MODULES = "vllm_w4a8.cli", "vllm_w4a8.quantize.pipeline"


def write_model(folder: Path, layers: int, shrink: int) -> None:
    config = Qwen3MoeConfig(
        vocab_size=_VOCABULARY,
        num_hidden_layers=layers,
        hidden_size=2048 // shrink,
        moe_intermediate_size=768 if shrink == 1 else 128,
        num_experts=128 // shrink**2,
        num_experts_per_tok=8 // shrink,
        num_attention_heads=32,
        num_key_value_heads=4,
        head_dim=128 // shrink,
    )
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.get_input_embeddings().weight.data.normal_()  # tokens stay distinct, so they reach every expert
    model.cpu().save_pretrained(folder)
    torch.cuda.empty_cache()


def write_text(model: Path, text: Path, samples: int, length: int) -> list[list[int]]:
    """Random words and a tokenizer for them. Returns the windows that our quantizer will read."""
    words = Tokenizer(models.WordLevel({f"w{token}": token for token in range(_VOCABULARY)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w0")
    tokenizer.save_pretrained(model)
    tokens = torch.randint(1, _VOCABULARY, (samples * length,), generator=torch.Generator().manual_seed(0))
    text.write_text("\n".join(f"w{token}" for token in tokens.tolist()))
    return read_windows(str(text), tokenizer, samples, length).tolist()


@contextmanager
def started(python: str, marks: Path, *modules: str) -> Iterator[subprocess.Popen[str]]:
    """A tool's process, which imports its libraries and waits."""
    command, pipe = [python, Path(__file__).with_name("stopwatch.py"), marks, *modules], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def measure(tool: subprocess.Popen[str], marks: Path, *arguments: object) -> dict[str, Any]:
    tool.communicate(json.dumps(list(map(str, arguments))) + "\n")
    if tool.returncode:
        raise SystemExit(f"{tool.args} ended with status {tool.returncode}")
    found = json.loads(marks.read_text())
    if len(found) != _LAYERS + 1:
        raise SystemExit(f"{tool.args} ran {len(found) - 1} layers, not {_LAYERS}")
    return {
        "seconds_per_layer": round((found[3]["seconds"] - found[1]["seconds"]) / 2, 3),
        "peak_gpu_bytes": {
            "one_layer": found[1]["peak_gpu_bytes"],
            "four_layers": found[4]["peak_gpu_bytes"],
        },
        "seconds_at_each_layer_and_the_end": [mark["seconds"] for mark in found],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("peer_python", help="the Python of an environment with llmcompressor 0.15")
    parser.add_argument("--samples", type=int, default=128)
    parser.add_argument("--length", type=int, default=2048)
    parser.add_argument("--shrink", type=int, choices=(1, 4), default=1, help="4 is a small shape, to try it")
    parser.add_argument("--output", type=Path, help="a JSON file")
    arguments = parser.parse_args()
    samples, length, device = (
        arguments.samples,
        arguments.length,
        "cuda" if torch.cuda.is_available() else "cpu",
    )
    result: dict[str, Any] = {
        "device": torch.cuda.get_device_name() if device == "cuda" else device,
        "versions": {name: version(name) for name in ("torch", "triton", "transformers")},
        "samples": samples,
        "length": length,
        "shrink": arguments.shrink,
    }

    def record(name: str, row: dict[str, Any]) -> None:
        result[name] = row
        peaks = " and ".join(f"{peak / 1e9:.1f}" for peak in row["peak_gpu_bytes"].values())
        print(f"{name}: {row['seconds_per_layer']:.2f} s a layer; {peaks} GB after 1 and 4", flush=True)
        if arguments.output:
            arguments.output.write_text(json.dumps(result, indent=1) + "\n")

    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        model, out, text, windows, marks = (
            Path(scratch, name) for name in ("model", "out", "text.txt", "windows.json", "marks.json")
        )
        ours = stack.enter_context(started(sys.executable, marks, *_OUR_MODULES))
        peer = stack.enter_context(started(arguments.peer_python, marks, "llm_compressor"))
        write_model(model, _LAYERS, arguments.shrink)
        windows.write_text(json.dumps(write_text(model, text, samples, length)))
        for tool in ours, peer:  # neither is timed while the other still loads
            if not (tool.stdout and tool.stdout.readline()):
                raise SystemExit(f"{tool.args} did not start")
        options = f"--calibration={text}", f"--samples={samples}", f"--length={length}", f"--device={device}"
        row = measure(ours, marks, "quantize", model, out, *options)
        report = json.loads((out / REPORT).read_text())
        size, symmetric = (report["settings"][key] for key in ("group_size", "symmetric"))
        result |= {"group_size": size, "symmetric": symmetric}
        worst = max(module["error"] for module in report["modules"])
        record("ours", row | {"largest_error": worst} | report["totals"])
        alike = [f"--group-size={size}"] + ["--zero-points"] * (not symmetric)
        record("llm-compressor", measure(peer, marks, model, windows, *alike))
    print(f"{result['llm-compressor']['seconds_per_layer'] / row['seconds_per_layer']:.2f}x as fast")


if __name__ == "__main__":
    main()
