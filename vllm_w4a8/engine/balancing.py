"""Expert load balancing copies an expert's rows between ranks, through one buffer for all layers."""

from typing import Any

import torch
from torch import nn
from vllm.distributed import get_ep_group

from ..errors import NAME
from ..layers.base import methods_of
from ..layers.moe import W4A8MoEMethod


def check_experts_can_move(model: nn.Module) -> None:
    """The values of a layer's experts decide on its layout, and each rank sees only its own."""
    balanced = [
        (method.info.name, method.describe(), method.layout, method.exact)
        for method in methods_of(model)
        if isinstance(method, W4A8MoEMethod) and method.balanced
    ]
    if not balanced:
        return
    group = get_ep_group()
    ranks: list[Any] = [None] * group.world_size
    torch.distributed.all_gather_object(ranks, balanced, group.cpu_group)
    first, first_runs, first_layout, first_exact = ranks[0][0]
    for rank, layers in enumerate(ranks):
        for name, runs, layout, exact in layers:
            if layout != first_layout:
                raise ValueError(
                    f"{NAME}: --enable-eplb needs all experts in one layout, but {first} on rank 0 is "
                    f"{first_runs}, and {name} on rank {rank} is {runs}"
                    + ('. Set "exact_scales": true' if exact or first_exact else "")
                )
