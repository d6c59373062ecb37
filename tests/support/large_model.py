"""A two-layer Qwen3-MoE checkpoint of any width, quick to write: its experts are rotations of one expert."""

from pathlib import Path

import torch

from tests.support.compressed import compress, write_checkpoint

LAYERS, VOCAB_SIZE = 2, 512

QWEN3_30B_A3B = dict(
    hidden_size=2048,
    moe_intermediate_size=768,
    num_experts=128,
    num_experts_per_tok=8,
    num_attention_heads=32,
    num_key_value_heads=4,
    head_dim=128,
)

# Sharp routing gives the last chosen expert little weight, so a near tie for that place matters little.
_ROUTER_GAIN = 3.0
_EXPERT_GAIN = 3.0  # the experts then make most of the residual stream
_ROTATION = 5  # rows from one expert to the next


def write_qwen3_moe(directory, shape, quantization=None) -> Path:
    """BF16, or compressed-tensors if given a `quantization_config`. The weights do not depend on which."""
    generator, tensors = torch.Generator().manual_seed(0), {}
    hidden, width, head = shape["hidden_size"], shape["moe_intermediate_size"], shape["head_dim"]
    queries, keys = shape["num_attention_heads"] * head, shape["num_key_value_heads"] * head

    def matrix(rows, columns, gain=1.0):
        return (torch.randn(rows, columns, generator=generator) * gain / columns**0.5).bfloat16()

    def norm(size):
        return (1 + 0.2 * torch.randn(size, generator=generator)).bfloat16()

    def projection(name, *arguments):
        weight = matrix(*arguments)
        return compress(name, weight, quantization)[0] if quantization else {f"{name}.weight": weight}

    for layer in (f"model.layers.{index}" for index in range(LAYERS)):
        for name, rows, columns in ("q", queries, hidden), ("k", keys, hidden), ("v", keys, hidden):
            tensors |= projection(f"{layer}.self_attn.{name}_proj", rows, columns)
        tensors |= projection(f"{layer}.self_attn.o_proj", hidden, queries)
        tensors |= {f"{layer}.self_attn.{name}_norm.weight": norm(head) for name in "qk"}
        tensors |= {f"{layer}.{name}_layernorm.weight": norm(hidden) for name in ("input", "post_attention")}
        tensors[f"{layer}.mlp.gate.weight"] = matrix(shape["num_experts"], hidden, _ROUTER_GAIN)
        first = projection("gate_proj", width, hidden) | projection("up_proj", width, hidden)
        first |= projection("down_proj", hidden, width, _EXPERT_GAIN)
        for expert in range(shape["num_experts"]):
            for key, tensor in first.items():
                tensors[f"{layer}.mlp.experts.{expert}.{key}"] = _for_expert(key, tensor, expert)
    tensors["model.embed_tokens.weight"] = matrix(VOCAB_SIZE, hidden, hidden**0.5)
    tensors["model.norm.weight"] = norm(hidden)
    tensors["lm_head.weight"] = matrix(VOCAB_SIZE, hidden)

    config = shape | dict(
        architectures=["Qwen3MoeForCausalLM"],
        model_type="qwen3_moe",
        dtype="bfloat16",
        num_hidden_layers=LAYERS,
        vocab_size=VOCAB_SIZE,
        max_position_embeddings=512,
        norm_topk_prob=True,
        tie_word_embeddings=False,
        bos_token_id=1,
        eos_token_id=2,
    )
    if quantization:
        config["quantization_config"] = quantization
    return write_checkpoint(directory, config, tensors)


def _for_expert(key, tensor, expert):
    if key.endswith("input_scale"):
        return tensor * (1 + expert % 4 / 8)
    return tensor.roll(expert * _ROTATION, 0) if tensor.ndim == 2 else tensor.clone()
