"""Puts a checkpoint's experts, a projection at a time, into this rank's two staged matrices."""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe import RoutedExperts

from ..checkpoints.scheme import Role
from ..checkpoints.stacked_experts import surplus
from ..errors import damaged, refuse
from ..planning.layers import intermediate_size, projections_of
from .moe_support import interleaves
from .shard import check_staged

GATE_UP, DOWN = "w13_", "w2_"
# vLLM's shard ids: the matrix that each goes to, and its place among that matrix's stacked parts.
_SHARDS = {"w1": (GATE_UP, 0), "w3": (GATE_UP, 1), "w2": (DOWN, 0)}


def local_parts(layer: RoutedExperts, prefix: str) -> dict[tuple[int, str], str]:
    """The checkpoint's projections that go into one matrix on this rank, by expert and shard id."""
    leaves = projections_of(layer)
    logical = layer.moe_config.num_logical_experts  # redundant experts start as copies of the first ones
    return {
        (expert, shard): f"{layer.layer_name}.{expert % logical}.{leaves[shard]}"
        for expert in range(layer.global_num_experts)
        if layer.expert_map_manager.is_local_expert(expert)
        for shard, (matrix, _) in _SHARDS.items()
        if matrix == prefix and shard in leaves
    }


def load_piece(layer: Any, number: int, shard_id: str, leaf: str, tensor: Tensor) -> None:
    """Give one tensor of one expert to the layer's own loader, whatever its method."""
    name = _SHARDS[shard_id][0] + leaf
    if not hasattr(layer, name):
        surplus(f"{layer.layer_name}.{number}.{projections_of(layer)[shard_id]}", leaf)
    shares = {shard_id: tensor}
    if name.startswith(GATE_UP) and interleaves(layer) and not hasattr(getattr(layer, name), "spec"):
        shares = _as_stock_halves(layer, shard_id, tensor)
    for expert in range(number, layer.global_num_experts, layer.moe_config.num_logical_experts):
        for shard, share in shares.items():
            param = getattr(layer, name)  # a layer that becomes whole replaces its parameters
            param.weight_loader(
                param=param,
                loaded_weight=share,
                weight_name=f"{layer.layer_name}.{name}",
                shard_id=shard,
                expert_id=expert,
                return_success=True,
            )


def _as_stock_halves(layer: Any, shard_id: str, half: Tensor) -> dict[str, Tensor]:
    """Half of an interleaved matrix, for vLLM's loader, which gives each rank a share of both halves.

    A rank needs two shares that are neighbours. Each is repeated, so that the loader cannot cut another out.
    """
    moe = layer.moe_config
    if moe.intermediate_size_per_partition * moe.tp_size != intermediate_size(moe):
        refuse(f"interleaved experts in floats, which vLLM's kernel for {layer.layer_name} pads")
    first = 2 * moe.tp_rank - _SHARDS[shard_id][1] * moe.tp_size
    shares = dict(enumerate(half.chunk(moe.tp_size)))
    wanted = {"w1": first, "w3": first + 1}
    return {shard: torch.cat([shares[n]] * moe.tp_size) for shard, n in wanted.items() if n in shares}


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
    moe, method, spec = layer.moe_config, layer.quant_method, param.spec
    if loaded_weight.ndim == 3 and not spec.in_groups:
        _load_stack(layer, param, loaded_weight, weight_name, shard_id)
        return True
    prefix, place = _SHARDS[shard_id]
    staging, rows = method.stagings[prefix], intermediate_size(moe) if prefix == GATE_UP else moe.hidden_dim
    local = layer.expert_map_manager.map_global_to_local(expert_id)
    on_every_rank = spec.role is Role.INPUT_SCALE and spec.kept and prefix == GATE_UP
    if local != -1 or on_every_rank:
        check_staged(param, method.info.name)
    if local == -1:
        if on_every_rank:
            scale = staging.read(spec, loaded_weight, rows, f"{layer.layer_name}.{expert_id}.{shard_id}")
            param.data[expert_id, place].copy_(scale)
        return False
    tensor = staging.receive(spec, loaded_weight, rows, [(expert_id, shard_id)])
    if not spec.kept:
        return True
    target = param.data[expert_id if on_every_rank else local]
    if not spec.has_rows:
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
