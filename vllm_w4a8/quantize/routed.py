"""Lays routed tokens out so that a batched matrix product serves many experts at once."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

_CPU_ROWS, _GPU_ROWS = 256, 1024  # of each expert in a tile


@dataclass(frozen=True)
class Tile:
    """Up to R tokens for each of a batch's first a experts. Padding has zero rows and gains."""

    rows: Tensor  # [a, R, K]
    gains: Tensor  # float32 [a, R]: the router's weights
    tokens: Tensor  # [a, R]

    def weighted(self) -> Tensor:
        return self.rows * self.gains[..., None]


@dataclass(frozen=True)
class Batch:
    """Experts that are solved together, the busiest first, and the tokens that chose them."""

    experts: Tensor  # [e]
    members: list[int]  # the same, on the host
    counts: list[int]  # of tokens
    _bounds: Tensor  # where each of the layer's experts begins among the slots
    _tokens: Tensor  # for each slot, sorted by expert
    _gains: Tensor

    def tiles(self, x: Tensor) -> Iterator[Tile]:
        """The rows of x [T, K] that each expert gets.

        Each tile takes the next rows of every expert that has any left, so uneven routing wastes little.
        """
        size = _CPU_ROWS if x.is_cpu else _GPU_ROWS
        firsts, ends = self._bounds[self.experts, None], self._bounds[self.experts + 1, None]
        for start in range(0, self.counts[0], size):
            active = sum(count > start for count in self.counts)
            slots = firsts[:active] + torch.arange(start, min(start + size, self.counts[0]), device=x.device)
            real = slots < ends[:active]
            slots %= len(self._tokens)
            tokens = self._tokens[slots]
            yield Tile(x[tokens].mul_(real[..., None]), self._gains[slots] * real, tokens)


def batches(ids: Tensor, gains: Tensor, experts: int, size: int) -> list[Batch]:
    """Split a layer's experts into batches of `size`, given the router's choices [T, top_k].

    Reading the experts' loads is the only wait for the device.
    """
    chosen, slots = ids.flatten().sort(stable=True)
    bounds = torch.searchsorted(chosen, torch.arange(experts + 1, device=ids.device))
    loads, busiest = bounds.diff().sort(descending=True, stable=True)
    counts, members = torch.stack((loads, busiest)).tolist()
    tokens, gains = slots // ids.shape[1], gains.flatten()[slots].float()
    parts = (slice(first, first + size) for first in range(0, experts, size))
    return [Batch(busiest[part], members[part], counts[part], bounds, tokens, gains) for part in parts]
