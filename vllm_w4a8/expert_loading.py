"""Puts a checkpoint's experts, a projection at a time, into this rank's two staged matrices."""

from typing import Any

from torch import Tensor
from vllm.model_executor.layers.fused_moe import RoutedExperts

from .checkpoints.common import damaged
from .checkpoints.scheme import Role
from .moe_features import interleaves
from .staging import check_staged

GATE_UP, DOWN = "w13_", "w2_"
# vLLM's shard ids: the matrix that each goes to, and its place among that matrix's stacked parts.
_SHARDS = {"w1": (GATE_UP, 0), "w3": (GATE_UP, 1), "w2": (DOWN, 0)}


def local_parts(layer: RoutedExperts, prefix: str) -> dict[tuple[int, str], str]:
    """The checkpoint's projections that go into one matrix on this rank, by expert and shard id."""
    leaves = {"w1": layer.ckpt_gate_proj_name, "w3": layer.ckpt_up_proj_name, "w2": layer.ckpt_down_proj_name}
    logical = layer.moe_config.num_logical_experts  # redundant experts start as copies of the first ones
    return {
        (expert, shard): f"{layer.layer_name}.{expert % logical}.{leaves[shard]}"
        for expert in range(layer.global_num_experts)
        if layer.expert_map_manager.is_local_expert(expert)
        for shard, (matrix, _) in _SHARDS.items()
        if matrix == prefix and leaves[shard]
    }


def load_projection(
    layer: Any,
    param: Any,
    loaded_weight: Tensor,
    weight_name: str,
    shard_id: str,
    expert_id: int,
    return_success: bool = False,
) -> bool:
    """The weight loader, for one projection of one expert. vLLM's own can only cut tensors evenly."""
    moe, method, stored = layer.moe_config, layer.quant_method, param.stored
    if loaded_weight.ndim == 3:
        _load_stack(layer, param, loaded_weight, weight_name, shard_id)
        return True
    prefix, place = _SHARDS[shard_id]
    staging, rows = method.stagings[prefix], moe.intermediate_size if prefix == GATE_UP else moe.hidden_dim
    local = layer.expert_map_manager.map_global_to_local(expert_id)
    on_every_rank = stored.role is Role.INPUT_SCALE and stored.kept and prefix == GATE_UP
    if local != -1 or on_every_rank:
        check_staged(param, method.site.name)
    if local == -1:
        if on_every_rank:
            scale = staging.read(stored, loaded_weight, rows, f"{layer.layer_name}.{expert_id}.{shard_id}")
            param.data[expert_id, place].copy_(scale)
        return False
    tensor = staging.receive(stored, loaded_weight, rows, [(expert_id, shard_id)])
    if not stored.kept:
        return True
    target = param.data[expert_id if on_every_rank else local]
    if not stored.has_rows:
        target = target[place]
    elif prefix == GATE_UP and interleaves(layer):  # the two parts are halves of one interleaved matrix
        offset = place * rows - moe.tp_rank * len(target)
        target = target[max(offset, 0) : max(offset + rows, 0)]
        tensor = tensor[max(-offset, 0) :][: len(target)]
    elif prefix == GATE_UP:
        target, tensor = target.split(staging.part_rows)[place], tensor.chunk(moe.tp_size)[moe.tp_rank]
    target.copy_(tensor)
    return True


def _load_stack(layer: Any, param: Any, stack: Tensor, weight_name: str, shard_id: str) -> None:
    """Llama 4's loader passes all of this rank's experts at once."""
    experts = [e for e in range(layer.global_num_experts) if layer.expert_map_manager.is_local_expert(e)]
    if len(stack) != len(experts):
        damaged(f"{weight_name} has {len(stack)} experts for a rank that holds {len(experts)}")
    for expert, matrix in zip(experts, stack, strict=True):
        load_projection(layer, param, matrix, weight_name, shard_id, expert)


load_projection.supports_moe_loading = True  # type: ignore[attr-defined]
