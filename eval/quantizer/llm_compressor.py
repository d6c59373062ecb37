"""The peer: llm-compressor's GPTQ on routed experts, with our tokens and by default its W4A16 preset.

    PYTHON eval/quantizer/llm_compressor.py MODEL WINDOWS.json [OUT] [--group-size N] [--zero-points]

It runs in an environment of its own, with llmcompressor 0.15, and imports nothing of this project.
"""

import argparse
import json
from pathlib import Path

import torch
from compressed_tensors.quantization import preset_name_to_scheme
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modeling.moe.linearize import load_quantizable_moe
from llmcompressor.modifiers.gptq import GPTQModifier
from transformers import AutoModelForCausalLM, AutoTokenizer

_EXPERTS = r"re:.*\.experts\.\d+\.(gate_proj|up_proj|down_proj)$"
_CPU_BATCH = 16  # matrices solved at once; by default it batches only on a GPU


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("windows", type=Path, help="a JSON list of lists of token ids")
    parser.add_argument("out", nargs="?", help="where to save the checkpoint")
    parser.add_argument("--batch", type=int, default=8, help="windows in a forward pass")
    parser.add_argument("--group-size", type=int, default=128)
    parser.add_argument("--zero-points", action="store_true")
    arguments = parser.parse_args(argv)
    scheme = preset_name_to_scheme("W4A16_ASYM" if arguments.zero_points else "W4A16", [_EXPERTS])
    scheme.weights.group_size = arguments.group_size
    windows, on_gpu = json.loads(arguments.windows.read_text()), torch.cuda.is_available()
    with load_quantizable_moe():
        model = AutoModelForCausalLM.from_pretrained(
            arguments.model, dtype="auto" if on_gpu else torch.float32
        )
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    oneshot(
        model,
        processor=tokenizer,
        recipe=GPTQModifier(
            config_groups={"group_0": scheme}, batched_quantization="auto" if on_gpu else _CPU_BATCH
        ),
        dataset=Dataset.from_dict({"input_ids": windows, "attention_mask": [[1] * len(w) for w in windows]}),
        num_calibration_samples=len(windows),
        max_seq_length=len(windows[0]),
        batch_size=arguments.batch,
        shuffle_calibration_samples=False,
        moe_calibrate_all_experts=False,
    )
    if arguments.out:
        model.save_pretrained(arguments.out, save_compressed=True, max_shard_size="500MB")
        tokenizer.save_pretrained(arguments.out)


if __name__ == "__main__":
    main()
