"""How a MoE call divides its scratch memory."""

import functools
import math
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from ..utils import round_up
from ..weights import LayerFormats
from .routing import max_tiles

_ALIGNMENT = 256

Part = tuple[tuple[int, ...], torch.dtype]
T = TypeVar("T", Part, Tensor)


class Buffers(NamedTuple, Generic[T]):
    """Of the tiled pipeline, in the order in which they lie. `SortedTokens` describes the sort's."""

    tiles: T
    positions: T
    sources: T
    ids: T  # the top-k's
    weights: T
    block_counts: T
    row_scales: T  # of `gathered`, and then of `hidden_q`
    row_weights: T
    hidden_q: T  # the quantized intermediate
    gathered: T  # each row's quantized input, if the experts' inputs differ
    wide: T  # the 16-bit intermediate, and then the terms


def layout(slots: int, tile_m: int, layer: LayerFormats, dtype: torch.dtype, gathers: bool) -> Buffers[Part]:
    gate_up, down = layer
    integers, floats = ((slots,), torch.int32), ((slots,), torch.float32)
    return Buffers(
        tiles=((1 + max_tiles(slots, down.experts, tile_m), 4), torch.int32),
        positions=integers,
        sources=integers,
        ids=integers,
        weights=floats,
        block_counts=((slots + down.experts,), torch.int16),
        row_scales=floats,
        row_weights=floats,
        hidden_q=((slots, down.k), down.activation.element.dtype),
        gathered=((slots if gathers else 0, gate_up.k), gate_up.activation.element.dtype),
        wide=((slots * max(down.n, down.k if gate_up.gated else gate_up.n),), dtype),
    )


def _size(part: Part) -> int:
    return math.prod(part[0]) * part[1].itemsize


def cut(scratch: Tensor, *parts: Part) -> list[Tensor]:
    """Aligned views, one after the other. A single split costs the host less than a slice for each."""
    sizes = [-scratch.data_ptr() % _ALIGNMENT]
    for part in parts:
        sizes += (size := _size(part)), -size % _ALIGNMENT
    pieces = scratch.split_with_sizes([*sizes, scratch.numel() - sum(sizes)])[1:-1:2]
    return [
        piece.view(dtype) if len(shape) == 1 else piece.view(dtype).view(*shape)
        for piece, (shape, dtype) in zip(pieces, parts, strict=True)
    ]


@functools.lru_cache(maxsize=2**14)
def total_bytes(slots: int, layer: LayerFormats, dtype: torch.dtype, gathers: bool) -> int:
    """Enough for any tile, and for the decode kernels."""
    return _ALIGNMENT + sum(
        round_up(_size(part), _ALIGNMENT) for part in layout(slots, 16, layer, dtype, gathers)
    )
