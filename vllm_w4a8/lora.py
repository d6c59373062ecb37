"""What LoRA needs from us: a warning where adapters may not fit, and the experts' corrections.

vLLM's kernels make both of those from 16-bit inputs, and ours add them.
"""

from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.fused_moe.experts.lora_context import MoELoRAContext
from vllm.model_executor.layers.fused_moe.experts.lora_experts_mixin import LoRAExpertsMixin

from .checkpoints.awq import Awq
from .checkpoints.checkpoint import Checkpoint
from .checkpoints.scheme import Role, Scheme
from .kernels.routing import Chosen
from .kernels.variants import Adapter
from .method import logger, methods_of
from .moe_features import interleaves
from .options import NAME


def warn_of_smoothing(model: nn.Module, checkpoint: Checkpoint) -> None:
    """No config says that it was smoothed, nor an adapter what it was trained on. So we cannot refuse."""
    if sign := _sign_of_smoothing(model, checkpoint):
        logger.warning(
            "%s: this checkpoint has %s, so it was probably smoothed: its norms and up projections give "
            "rescaled channels, and only its own weights make up for that. A LoRA adapter trained on the "
            "original model gives WRONG output here. Use adapters trained on this checkpoint, merge the "
            "adapter before quantizing, or serve a checkpoint that is not smoothed.",
            *(NAME, sign),
        )


def _sign_of_smoothing(model: nn.Module, checkpoint: Checkpoint) -> str | None:
    """By the stored schemes: the option "activations" can drop static scales, but not undo the smoothing."""
    modules = (module for method in methods_of(model) for module in checkpoint.modules_of(method.site))
    for scheme in map(checkpoint.scheme_of, modules):
        if not isinstance(scheme, Scheme):
            continue
        if isinstance(checkpoint.format, Awq) or scheme.kept(Role.FACTORS):
            return "AWQ weights"
        if scheme.static_input and scheme.activation_dtype == torch.int8:
            return "static INT8 input scales"
    return None


def expert_adapter(
    experts: LoRAExpertsMixin,
    lora: MoELoRAContext,
    layer: Any,
    x: Tensor,
    routing: Chosen,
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
