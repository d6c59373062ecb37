"""Says what each of vLLM's layers is for, and what the checkpoint calls it."""

from collections.abc import Mapping, Sequence

from torch import nn
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear

from .checkpoints.scheme import Kind

_ROUTERS = {"gate", "router", "shared_expert_gate"}
_MLP = {"gate_up_proj", "gate_proj", "up_proj", "down_proj"}
# Not MLA's kv_b_proj, whose weight the attention layer reads for itself.
_ATTENTION = {
    *("qkv_proj", "q_proj", "k_proj", "v_proj", "o_proj"),
    *("fused_qkv_a_proj", "q_a_proj", "q_b_proj", "kv_a_proj_with_mqa"),
}
_ENCODERS = ("visual", "vision", "audio")


def kind_of(layer: nn.Module, name: str) -> Kind:
    """The job of a linear or of a set of experts. A name that is not known here is `Kind.OTHER`."""
    *parents, leaf = name.split(".")
    if isinstance(layer, RoutedExperts):
        return Kind.EXPERTS
    if isinstance(layer, GateLinear) or leaf in _ROUTERS:
        return Kind.ROUTER
    if any(parent.startswith(_ENCODERS) for parent in parents):
        return Kind.OTHER
    if leaf in _MLP:
        return Kind.SHARED_EXPERTS if any(p.startswith("shared_") for p in parents) else Kind.MLP
    return Kind.ATTENTION if leaf in _ATTENTION else Kind.OTHER


def checkpoint_parts(layer: nn.Module, name: str, fusions: Mapping[str, Sequence[str]]) -> tuple[str, ...]:
    """The names of the separate projections that vLLM loads into this layer."""
    if isinstance(layer, RoutedExperts):
        projections = (layer.ckpt_gate_proj_name, layer.ckpt_up_proj_name, layer.ckpt_down_proj_name)
        experts = range(layer.moe_config.num_logical_experts)
        return tuple(f"{name}.{expert}.{leaf}" for expert in experts for leaf in projections if leaf)
    parent, dot, leaf = name.rpartition(".")
    return tuple(parent + dot + part for part in fusions.get(leaf, (leaf,)))
