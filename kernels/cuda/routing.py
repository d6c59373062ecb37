"""Builds and launches routing.cu."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from ..moe import RouterLogits, Routing
from ..moe.routing import SortedTokens
from ..runtime.nvrtc import Binary, Kernel, Target, compile_source
from ..utils import ceil_div, round_up
from .macros import RouterKind

MAX_EXPERTS = 1024  # a thread each
MAX_TOP_K = 32  # a lane each
FUSED_TOKENS = 32  # up to here the sort's one block does the top-k too, with a warp for each token
RECOUNTED_BLOCKS = 16  # up to here each of the sort's blocks counts all slots, which spares a launch


class Params(NamedTuple):
    logits: Tensor | None
    padding: Tensor | None
    ids: Tensor
    weights: Tensor
    expert_map: Tensor | None
    down_input_scales: Tensor | None
    tiles: Tensor
    positions: Tensor
    sources: Tensor
    row_weights: Tensor
    block_counts: Tensor | None
    choice_bias: Tensor | None
    expert_scales: Tensor | None
    tokens: int
    top_k: int
    router_experts: int
    logit_stride: int
    renormalize: bool
    id_stride: int
    map_size: int
    experts: int
    tile_m: int
    down_scale_stride: int
    follows_own: bool


def build(target: Target, router: RouterKind) -> Binary:
    return compile_source(
        "routing.cu", target, Params, router.macros() | {"FUSED_SLOTS": FUSED_TOKENS * MAX_TOP_K}
    )


@functools.cache
def _kernels(device: torch.device, router: RouterKind) -> tuple[Kernel, Kernel, Kernel]:
    binary = build(Target.of(device), router)
    return Kernel(binary, "top_k"), Kernel(binary, "count"), Kernel(binary, "sort")


def run(
    routing: Routing,
    sorted_tokens: SortedTokens,
    expert_map: Tensor | None,
    down_input_scale: Tensor | None,
) -> None:
    """Fill `sorted_tokens`."""
    tokens, top_k = routing.shape
    top_k_kernel, count_kernel, sort_kernel = _kernels(sorted_tokens.tiles.device, RouterKind.of(routing))
    router, chosen = (routing, sorted_tokens.top_k) if isinstance(routing, RouterLogits) else (None, routing)
    params = Params(
        logits=router.logits if router else None,
        padding=router.padding if router else None,
        ids=chosen.ids,
        weights=chosen.weights,
        expert_map=expert_map,
        down_input_scales=down_input_scale,
        tiles=sorted_tokens.tiles,
        positions=sorted_tokens.positions,
        sources=sorted_tokens.sources,
        row_weights=sorted_tokens.row_weights,
        block_counts=None,
        choice_bias=router.bias if router else None,
        expert_scales=router.expert_scales if router else None,
        tokens=tokens,
        top_k=top_k,
        router_experts=router.logits.shape[1] if router else 0,
        logit_stride=router.logits.stride(0) if router else 0,
        renormalize=router.renormalize if router else False,
        id_stride=chosen.ids.itemsize // 4,
        map_size=0 if expert_map is None else len(expert_map),
        experts=sorted_tokens.experts,
        tile_m=sorted_tokens.tile_m,
        down_scale_stride=down_input_scale is not None and down_input_scale.numel() > 1,
        follows_own=False,
    )
    if router and tokens > FUSED_TOKENS:
        top_k_kernel.launch(params, blocks=ceil_div(tokens, 4), threads=128)
        params = params._replace(logits=None, follows_own=True)
    wanted = min(max(tokens * top_k // 8, 128), 1024) if params.logits is None else 32 * tokens
    threads = round_up(max(wanted, sorted_tokens.experts), 32)
    blocks = ceil_div(tokens * top_k, threads)
    if blocks > RECOUNTED_BLOCKS:
        params = params._replace(block_counts=sorted_tokens.block_counts)
        count_kernel.launch(params, blocks=blocks, threads=threads)
        params = params._replace(follows_own=True)
    sort_kernel.launch(params, blocks=blocks, threads=threads)
