"""LoRA's terms for the experts. vLLM's kernels make them from 16-bit inputs, and ours add them."""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.experts.lora_context import MoELoRAContext
from vllm.model_executor.layers.fused_moe.experts.lora_experts_mixin import LoRAExpertsMixin

from ..kernels.moe import Adapter, TopK
from ..loading.moe_support import interleaves


def expert_adapter(
    experts: LoRAExpertsMixin,
    lora: MoELoRAContext,
    layer: Any,
    x: Tensor,
    routing: TopK,
    expert_map: Tensor | None,
) -> Adapter:
    """The corrections for the unquantized tokens x, each by its request's adapter."""
    (tokens, top_k), hidden, moe = routing.shape, x.shape[1], layer.moe_config
    width = moe.intermediate_size_per_partition
    rows = width * (1 + moe.is_act_and_mul)
    shared: dict[str, Any] = dict(
        num_tokens=tokens,
        top_k_num=top_k,
        # vLLM chooses its tiles by the shapes that float weights would have.
        w1=torch.empty(lora.local_num_experts, rows, hidden, device="meta"),
        w2=torch.empty(lora.local_num_experts, hidden, width, device="meta"),
        topk_weights=torch.ones_like(routing.weights)
        if layer.apply_router_weight_on_input
        else routing.weights,
    )
    gate_up = x.new_zeros(tokens, top_k, rows)
    sorting = experts.apply_w13_lora(
        lora, y=gate_up, x=x, topk_ids=routing.ids, expert_map=expert_map, **shared
    )
    if interleaves(layer):
        gate_up = gate_up.unflatten(-1, (width, 2)).mT
    names = "sorted_token_ids_lora", "expert_ids_lora", "num_tokens_post_padded_lora", "token_lora_mapping"
    shared |= zip(names, sorting, strict=True)

    def down(intermediate: Tensor) -> Tensor:
        terms = x.new_zeros(tokens, top_k, hidden)
        experts.apply_w2_lora(lora, y=terms, x=intermediate, **shared)
        return terms.flatten(0, 1)

    return Adapter(gate_up.reshape(tokens * top_k, rows), down, layer.adapter_order)
