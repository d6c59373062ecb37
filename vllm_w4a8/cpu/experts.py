"""Unquantized experts in PyTorch: the baseline that the quantized ones are compared with."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUUnquantizedExperts

from ..errors import NotInCpuMode
from .linear import linear

_GATES: dict[MoEActivation, Callable[[torch.Tensor], torch.Tensor]] = {
    MoEActivation.SILU: F.silu,
    MoEActivation.GELU: F.gelu,
    MoEActivation.GELU_TANH: partial(F.gelu, approximate="tanh"),
}


def prepare_weights(self: CPUUnquantizedExperts, layer: Any) -> None:
    """Replaces `process_weights_after_loading`. The weights stay as the checkpoint has them."""
    if layer.activation not in (*_GATES, MoEActivation.SWIGLUOAI):
        raise NotInCpuMode(f"unquantized experts with the {layer.activation.value} activation")
    if self.moe_config.swiglu_limit is not None:
        raise NotInCpuMode("unquantized experts with a clamped activation")


def _activated(both: torch.Tensor, activation: MoEActivation) -> torch.Tensor:
    if activation == MoEActivation.SWIGLUOAI:
        gate, up = both[:, ::2].clamp(max=7), both[:, 1::2].clamp(-7, 7)
        return gate * (1.702 * gate).sigmoid() * (up + 1)
    gate, up = both.chunk(2, dim=-1)
    return _GATES[activation](gate) * up


def apply(
    self: CPUUnquantizedExperts,
    *,
    output: torch.Tensor,
    hidden_states: torch.Tensor,
    w1: torch.Tensor,
    w2: torch.Tensor,
    topk_weights: torch.Tensor,
    topk_ids: torch.Tensor,
    activation: MoEActivation,
    expert_map: torch.Tensor | None,
    apply_router_weight_on_input: bool,
    **unused: Any,
) -> None:
    """Replaces `apply`. Expert id -1, and another rank's expert, add nothing."""
    if expert_map is not None:
        topk_ids = torch.where(topk_ids < 0, -1, expert_map[topk_ids])
    total = torch.zeros(hidden_states.shape, dtype=torch.float32)
    for expert in topk_ids[topk_ids >= 0].unique().tolist():
        tokens, choices = (topk_ids == expert).nonzero(as_tuple=True)
        bias1, bias2 = (None if bias is None else bias[expert] for bias in (self.w1_bias, self.w2_bias))
        middle = _activated(linear(hidden_states[tokens], w1[expert], bias1), activation)
        rows = linear(middle, w2[expert], bias2).float()
        if not apply_router_weight_on_input:
            rows *= topk_weights[tokens, choices, None]
        total.index_add_(0, tokens, rows)
    output.copy_(total)


def sqrtsoftplus_top_k(
    router_logits: torch.Tensor, bias: torch.Tensor, top_k: int, scale: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """DeepSeek-V4's routing. The bias chooses experts and does not weigh them."""
    scores = F.softplus(router_logits.float()).sqrt()
    ids = (scores + bias).topk(top_k).indices
    return scale * F.normalize(scores.gather(1, ids), p=1, dim=1), ids.int()
