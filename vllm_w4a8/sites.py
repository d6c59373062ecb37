"""Says what each of vLLM's layers is for, and what the checkpoint calls it."""

from collections.abc import Mapping, Sequence

from torch import nn
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear

from .checkpoints.names import FUSIONS, kind_of_name
from .checkpoints.scheme import Kind


def kind_of(layer: nn.Module, name: str) -> Kind:
    """The job of a linear or of a set of experts."""
    if isinstance(layer, RoutedExperts):
        return Kind.EXPERTS
    if isinstance(layer, GateLinear):
        return Kind.ROUTER
    kind = kind_of_name(name)
    return Kind.MLP if kind is Kind.EXPERTS else kind  # some models build each expert from linears


def checkpoint_parts(layer: nn.Module, name: str, fusions: Mapping[str, Sequence[str]]) -> tuple[str, ...]:
    """The names of the separate projections that vLLM loads into this layer."""
    if isinstance(layer, RoutedExperts):
        projections = (layer.ckpt_gate_proj_name, layer.ckpt_up_proj_name, layer.ckpt_down_proj_name)
        experts = range(layer.moe_config.num_logical_experts)
        return tuple(f"{name}.{expert}.{leaf}" for expert in experts for leaf in projections if leaf)
    parent, dot, leaf = name.rpartition(".")
    return tuple(parent + dot + part for part in fusions.get(leaf) or FUSIONS.get(leaf, (leaf,)))
