"""A generated model's config.json, less its quantization."""

from typing import Any

from .reference import EPSILON
from .shapes import GLM, GPT_OSS, LINEAR_HEAD_SIZE, QWEN3_5, Model

ROPE_THETA = 1e6
CONVOLUTION_WIDTH = 4  # before linear attention


def config_fields(model: Model) -> dict[str, Any]:
    rope: dict[str, Any] = {"rope_type": "default", "rope_theta": ROPE_THETA}
    if model.rotary < 1:
        rope["partial_rotary_factor"] = model.rotary
    if model.family == GPT_OSS:  # vLLM's class takes only YaRN, which with a factor of 1 changes nothing
        rope |= dict(rope_type="yarn", factor=1.0, beta_fast=32.0, beta_slow=1.0)
        rope["original_max_position_embeddings"] = 2**17
    return _own_fields(model) | {
        "model_type": model.family,
        "hidden_size": model.experts.hidden,
        "num_experts_per_tok": model.experts.top_k,
        "num_hidden_layers": model.layers,
        "num_attention_heads": model.heads,
        "num_key_value_heads": model.kv_heads,
        "head_dim": model.head_size,
        "vocab_size": model.vocabulary,
        "rms_norm_eps": EPSILON,
        "rope_parameters": rope,
        "tie_word_embeddings": False,
    }


def _own_fields(model: Model) -> dict[str, Any]:
    size = model.experts
    if model.family == GPT_OSS:
        return {
            "intermediate_size": size.intermediate,
            "num_local_experts": size.number,
            "sliding_window": model.prompt,
            "quantization_config": {"quant_method": "mxfp4"},
        }
    fields: dict[str, Any] = {"moe_intermediate_size": size.intermediate, "norm_topk_prob": True}
    if model.family == GLM:
        return fields | {
            "n_routed_experts": size.number,
            "n_shared_experts": model.shared // size.intermediate,
            "first_k_dense_replace": 0,
            "attention_bias": True,
        }
    fields["num_experts"] = size.number
    if model.family == QWEN3_5:
        kinds = ["linear_attention" if model.is_linear(n) else "full_attention" for n in range(model.layers)]
        fields |= {"shared_expert_intermediate_size": model.shared, "layer_types": kinds}
    if model.linear_heads:
        fields |= {
            "linear_num_key_heads": model.linear_heads[0],
            "linear_num_value_heads": model.linear_heads[1],
            "linear_key_head_dim": LINEAR_HEAD_SIZE,
            "linear_value_head_dim": LINEAR_HEAD_SIZE,
            "linear_conv_kernel_dim": CONVOLUTION_WIDTH,
            "mamba_ssm_dtype": "float32",
        }
    return fields
