"""Builds and launches route.cu."""

import functools

import torch
from torch import Tensor

from ..routing import Chosen, Logits, Schedule
from ..weights import ceil_div, round_up
from .runtime import Kernel, compile_source

MOST_EXPERTS = 1024  # a thread each
MOST_CHOICES = 32  # a lane each
FUSED_TOKENS = 32  # up to here the sort's one block chooses too, with a warp for each token


def logit_kind(routing: Chosen | Logits) -> tuple[torch.dtype, int]:
    """What choice.cuh is compiled for: the logits' type, and how many each lane holds."""
    if isinstance(routing, Chosen):
        return torch.float32, 1
    return routing.logits.dtype, ceil_div(routing.logits.shape[1], 32)


def macros(logit_dtype: torch.dtype, per_lane: int) -> dict[str, int]:
    return {
        "LOGIT_BYTES": logit_dtype.itemsize,
        "LOGIT_BF16": logit_dtype == torch.bfloat16,
        "PER_LANE": per_lane,
    }


def build(logit_dtype: torch.dtype, per_lane: int) -> tuple[bytes, str]:
    fused = {"FUSED_SLOTS": FUSED_TOKENS * MOST_CHOICES}
    return compile_source("route.cu", macros(logit_dtype, per_lane) | fused, {})


@functools.cache
def _kernels(device: torch.device, logit_dtype: torch.dtype, per_lane: int) -> tuple[Kernel, Kernel]:
    code, _ = build(logit_dtype, per_lane)
    return Kernel(code, "top_k"), Kernel(code, "sort")


def run(
    routing: Chosen | Logits,
    schedule: Schedule,
    expert_map: Tensor | None,
    down_input_scale: Tensor | None,
) -> None:
    """Fill the schedule."""
    (tokens, top_k), device = routing.shape, schedule.tiles.device
    choose, sort = _kernels(device, *logit_kind(routing))
    if isinstance(routing, Logits):
        logits, padding, chosen = routing.logits, routing.padding, schedule.chosen
        router = (logits.shape[1], logits.stride(0), routing.renormalize)
    else:
        logits, padding, chosen, router = None, None, routing, (0, 0, False)
    pointers = (
        *(padding, chosen.ids, chosen.weights, expert_map, down_input_scale, schedule.tiles),
        *(schedule.positions, schedule.sources, schedule.row_weights),
    )
    numbers = (
        *(tokens, top_k, *router, chosen.ids.itemsize // 4, 0 if expert_map is None else len(expert_map)),
        *(schedule.experts, schedule.tile_rows),
        down_input_scale is not None and down_input_scale.numel() > 1,
    )
    after_top_k = logits is not None and tokens > FUSED_TOKENS
    if after_top_k:
        choose.launch(ceil_div(tokens, 4), 128, (logits, *pointers), (*numbers, False))
        logits = None
    wanted = min(max(tokens * top_k // 8, 128), 1024) if logits is None else 32 * tokens
    threads = round_up(max(wanted, schedule.experts), 32)
    sort.launch(ceil_div(tokens * top_k, threads), threads, (logits, *pointers), (*numbers, after_top_k))
