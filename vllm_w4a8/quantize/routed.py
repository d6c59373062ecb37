"""Lays routed tokens out so that a batched matrix product serves many experts at once."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

_CPU_ROWS, _GPU_ROWS = 256, 1024  # of each expert in a tile


@dataclass(frozen=True)
class Batch:
    """Experts that are solved together, the busiest first, and the tokens that chose them."""

    experts: Tensor  # [e]
    counts: list[int]  # of tokens
    _firsts: Tensor  # [e]: where each one's slots begin
    _ends: Tensor
    _tokens: Tensor  # for each slot, sorted by expert
    _gains: Tensor
    _x: Tensor

    def tiles(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Float32 inputs [a, R, K] and router weights [a, R] of the first a experts, padded with zeros.

        Each tile takes the next rows of every expert that has any left, so uneven routing wastes little.
        """
        size = _CPU_ROWS if self._x.is_cpu else _GPU_ROWS
        for start in range(0, self.counts[0], size):
            active = sum(count > start for count in self.counts)
            rows = torch.arange(start, min(start + size, self.counts[0]), device=self._x.device)
            slots = self._firsts[:active, None] + rows
            real = slots < self._ends[:active, None]
            slots = slots * real
            yield self._x[self._tokens[slots]].float().mul_(real[..., None]), self._gains[slots] * real


def batches(x: Tensor, ids: Tensor, gains: Tensor, experts: int, size: int) -> Iterator[Batch]:
    """Split a layer's experts into batches of `size`, given inputs [T, K] and their routing [T, top_k].

    Reading the experts' loads is the only wait for the device.
    """
    chosen, slots = ids.flatten().sort(stable=True)
    bounds = torch.searchsorted(chosen, torch.arange(experts + 1, device=x.device))
    loads, busiest = bounds.diff().sort(descending=True, stable=True)
    counts, tokens, gains = loads.tolist(), slots // ids.shape[1], gains.flatten()[slots].float()
    for first in range(0, experts, size):
        members = busiest[first : first + size]
        yield Batch(
            members, counts[first : first + size], bounds[members], bounds[members + 1], tokens, gains, x
        )
