"""Writes granite.safetensors: a corner of one MoE layer of a real model, and the inputs that reach it.

The source is IBM's granite-3.1-1b-a400m-instruct (Apache-2.0). Kept are 128 of 512 channels of three experts.
"""

from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from vllm_w4a8.kernels.weights.rtn import quantize_int4

MODEL, LAYER, CHANNELS = "ibm-granite/granite-3.1-1b-a400m-instruct", 12, 128
TEXT = "In 1858 the first telegraph cable crossed the Atlantic. "
TEXT += "It failed within weeks: def retry(n): return n + 1"

if __name__ == "__main__":
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
    layer, seen = model.model.layers[LAYER], []
    norm = layer.post_attention_layernorm
    norm.register_forward_hook(lambda module, inputs, output: seen.extend((inputs[0][0], output[0])))
    with torch.no_grad():
        model(**AutoTokenizer.from_pretrained(MODEL)(TEXT, return_tensors="pt"))
        by_shape = {tuple(weight.shape): weight for weight in layer.block_sparse_moe.parameters()}
        logits = seen[1] @ by_shape[32, 1024].T
        experts = logits.float().softmax(-1).sum(0).topk(3).indices
        gate_up = by_shape[32, 1024, 1024][experts].unflatten(1, (2, 512))[:, :, :CHANNELS].flatten(1, 2)
        tensors = {"x": seen[0], "norm": norm.weight, "logits": logits[:, experts]}
        for name, weight in ("gate_up", gate_up), ("down", by_shape[32, 1024, 512][experts][..., :CHANNELS]):
            quantized = quantize_int4(weight.contiguous(), 128)
            tensors |= {f"{name}.{part}": getattr(quantized, part) for part in ("codes", "scales", "zeros")}
    save_file(
        {name: t.contiguous() for name, t in tensors.items()}, Path(__file__).with_name("granite.safetensors")
    )
