"""Seconds and GPU memory for one layer of Qwen3-30B-A3B's shape: our quantizer beside llm-compressor's.

    python -m eval.quantizer.speed PEER_PYTHON [--output FILE]

Each tool quantizes a generated model of one layer and of four, in a process of its own. A layer's time is a
third of the difference, which leaves out start-up. An earlier, untimed run fills Triton's cache.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast, Qwen3MoeConfig

from vllm_w4a8.quantize.calibration import read_windows

_VOCABULARY, _DEPTHS = 8192, (1, 4)
_OURS = """
import json, sys, time, torch
import vllm_w4a8.quantize.pipeline
from vllm_w4a8.quantize import Settings, quantize
model, text, samples, length = sys.argv[1:]
settings, on_gpu = Settings(samples=int(samples), length=int(length)), torch.cuda.is_available()
start = time.perf_counter()
quantize(model, model + "-out", text, settings, device="cuda" if on_gpu else "cpu", overwrite=True)
peak = torch.cuda.max_memory_allocated() if on_gpu else 0
print(json.dumps({"seconds": time.perf_counter() - start, "peak_gpu_bytes": peak}))
"""


def write_model(folder: Path, layers: int, shrink: int, tokenizer: PreTrainedTokenizerFast) -> str:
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
    tokenizer.save_pretrained(folder)
    torch.cuda.empty_cache()
    return str(folder)


def measure(*command: object) -> dict[str, float]:
    done = subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, text=True, check=True)
    return json.loads(next(line for line in done.stdout.splitlines() if line.startswith('{"seconds"')))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("peer_python", help="the Python of an environment with llmcompressor 0.15")
    parser.add_argument("--samples", type=int, default=128)
    parser.add_argument("--length", type=int, default=2048)
    parser.add_argument("--shrink", type=int, choices=(1, 4), default=1, help="4 is a small shape, to try it")
    parser.add_argument("--output", type=Path, help="a JSON file")
    arguments = parser.parse_args()
    samples, length = arguments.samples, arguments.length
    words = Tokenizer(models.WordLevel({f"w{token}": token for token in range(_VOCABULARY)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w0")
    result: dict = {"device": torch.cuda.get_device_name() if torch.cuda.is_available() else "cpu"}
    result |= {"samples": samples, "length": length, "shrink": arguments.shrink}
    with tempfile.TemporaryDirectory() as scratch:
        text, windows = Path(scratch, "text.txt"), Path(scratch, "windows.json")
        tokens = torch.randint(
            1, _VOCABULARY, (samples * length,), generator=torch.Generator().manual_seed(0)
        )
        text.write_text("\n".join(f"w{token}" for token in tokens.tolist()))
        windows.write_text(json.dumps(read_windows(str(text), tokenizer, samples, length).tolist()))
        folders = [write_model(Path(scratch, f"model{n}"), n, arguments.shrink, tokenizer) for n in _DEPTHS]
        peer = Path(__file__).with_name("llm_compressor.py")
        tools = {
            "ours": lambda model: measure(sys.executable, "-c", _OURS, model, text, samples, length),
            "llm-compressor": lambda model: measure(arguments.peer_python, peer, model, windows),
        }
        for name, tool in tools.items():
            if torch.cuda.is_available():
                tool(folders[0])
            shallow, deep = map(tool, folders)
            seconds = (deep["seconds"] - shallow["seconds"]) / (_DEPTHS[1] - _DEPTHS[0])
            result[name] = {"seconds_per_layer": seconds, "one_layer": shallow, "four_layers": deep}
            peaks = " and ".join(f"{run['peak_gpu_bytes'] / 1e9:.1f}" for run in (shallow, deep))
            print(f"{name}: {seconds:.1f} s a layer; {peaks} GB of GPU memory for 1 and 4 layers", flush=True)
    if arguments.output:
        arguments.output.write_text(json.dumps(result, indent=1) + "\n")


if __name__ == "__main__":
    main()
