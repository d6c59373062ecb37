"""Calibrates and rounds a layer's routed experts, many at a time.

Gate and up are one matrix. Down is calibrated on what the rounded gate and up make. Before it is rounded,
it is moved to cancel part of the gap between the layer's output and the unquantized model's, so it also
corrects for earlier layers.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..kernels.utils import ceil_div
from . import gptq
from .grids import Grid
from .layer import Calls
from .moments import Moments, peaks_of
from .results import Result, tally
from .routed import Batch, Tile, batches
from .static_inputs import input_scales, scales_intermediates
from .structure import activate, first_stack

_CPU_BYTES = 2**29  # for the experts that are solved at once; a GPU gives a quarter of its memory
# Each of a token's experts fits the whole gap on its own, and takes this much of its fit, over top_k.
# Below 2, they cannot widen the gap even if they all find the same fit.
_CORRECTION, _MOST_CORRECTION = 1.6, 0.5
_LARGEST_GAP, _LARGEST_STATE = 3.0, 4.0  # times the median token's, so that a few cannot decide a fit
_POOLED_ROWS = 2**14  # converted to float32 at once


@dataclass(frozen=True)
class Problem:
    """Once the experts have added their output to `output` [T, hidden], it should be near `wanted`."""

    experts: Any
    calls: Calls
    output: Tensor
    wanted: Tensor
    states: Tensor  # what the unquantized layer makes of the tokens


def quantize_experts(
    problem: Problem,
    stored: str,
    leaves: tuple[str, str, str],
    grid: Grid,
    static: str | None,
    result: Result,
) -> None:
    """The checkpoint calls an expert's gate, up and down `stored.EXPERT.LEAF`."""
    experts, (x, ids, gains) = problem.experts, problem.calls
    count, hidden, width = experts.down_proj.shape
    parts = leaves if first_stack(experts) == "gate_up_proj" else leaves[1:]
    groups = batches(ids, gains, count, _batch_size(count, hidden, width, x.device))
    rounding = _Rounding(experts, groups, _importance(problem.states), stored, parts, grid, result)
    gap = problem.wanted.to(torch.float32, copy=True).sub_(problem.output)
    intermediates = rounding.gate_up(x, gap)
    share = min(_MOST_CORRECTION, _CORRECTION / ids.shape[1])
    peaks = rounding.down(intermediates, gap, share, problem.output)
    if static:
        shared = input_scales(peaks_of(x).amax()[None], static).expand(count, 1)
        down = [input_scales(peaks, static)] if scales_intermediates(static) else []
        for part, scales in enumerate([shared] * (len(parts) - 1) + down):
            result.add(rounding.names(range(count), part), "input_scale", scales)


@dataclass(frozen=True)
class _Rounding:
    """The two stages, and what they share."""

    experts: Any
    groups: list[Batch]
    importance: Tensor  # [T]
    stored: str
    leaves: tuple[str, ...]  # any gate, up and down
    grid: Grid
    result: Result

    def names(self, members: Iterable[int], part: int) -> list[str]:
        return [f"{self.stored}.{expert}.{self.leaves[part]}" for expert in members]

    def gate_up(self, x: Tensor, gap: Tensor) -> list[list[Tile]]:
        """Returns each batch's intermediates, and takes what the unrounded down makes of them from `gap`."""
        _, hidden, width = self.experts.down_proj.shape
        pooled = Moments(1, hidden, x.device)
        for some, weights in zip(x.split(_POOLED_ROWS), self.importance.split(_POOLED_ROWS), strict=True):
            pooled.add(some.float()[None], weights[None])
        tallies, intermediates = [], []
        for batch in self.groups:
            weight = self.experts.get_parameter(first_stack(self.experts))[batch.experts]
            moments = self._moments(batch, batch.tiles(x), hidden)
            solution = gptq.solve(weight, moments.hessian(pooled), self.grid)
            for part in range(len(self.leaves) - 1):
                rows = slice(part * width, (part + 1) * width)
                self.result.store(self.names(batch.members, part), solution, self.grid, rows)
            tallies.append(tally(moments, weight, solution))
            intermediates.append(list(_intermediates(self.experts, batch.tiles(x), solution.weight)))
            del moments, solution
            _add_outputs(gap, intermediates[-1], -self.experts.down_proj[batch.experts].float())
        loads = [load for batch in self.groups for load in batch.counts]
        self.result.report(
            f"{self.stored}.gate_up",
            tallies,
            fewest_tokens=min(loads),
            experts_without_tokens=loads.count(0),
            thin_experts=sum(0 < load < hidden for load in loads),
        )
        return intermediates

    def down(self, intermediates: list[list[Tile]], gap: Tensor, share: float, output: Tensor) -> Tensor:
        """Adds the rounded experts to `output`, and returns their largest inputs [E]. It overwrites `gap`."""
        count, hidden, width = self.experts.down_proj.shape
        limits = _limit(gap.norm(dim=1) * self.importance, _LARGEST_GAP)
        gap *= (share * self.importance.square() * limits)[:, None]
        tallies, total, peaks = [], output.float(), gap.new_zeros(count)
        for batch, tiles in zip(self.groups, intermediates, strict=True):
            moments = self._moments(batch, tiles, width)
            cross = gap.new_zeros(len(batch.members), width, hidden)
            for tile in tiles:
                cross[: len(tile.rows)].baddbmm_(tile.weighted().mT, gap[tile.tokens])
            weight = self.experts.down_proj[batch.experts] + moments.fit(cross)
            solution = gptq.solve(weight, moments.hessian(), self.grid)
            self.result.store(self.names(batch.members, -1), solution, self.grid)
            tallies.append(tally(moments, weight, solution))
            peaks[batch.experts] = moments.peaks.amax(1)
            _add_outputs(total, tiles, solution.weight)
            del moments, solution
        output.copy_(total)
        self.result.report(f"{self.stored}.down", tallies)
        return peaks

    def _moments(self, batch: Batch, tiles: Iterable[Tile], columns: int) -> Moments:
        """A token's error reaches the output times its router weight, so it counts as that squared."""
        moments = Moments(len(batch.members), columns, batch.experts.device)
        for tile in tiles:
            moments.add(tile.rows.float(), tile.gains * self.importance[tile.tokens])
        return moments


def _importance(states: Tensor) -> Tensor:
    """How much each token's error counts, given the layer's output [T, hidden].

    The next norm divides an error by the size of its token's state. An attention sink's is a thousand times
    the others', so what it gives an expert would otherwise fill that expert's Hessian for no gain.
    """
    return _limit(torch.linalg.vector_norm(states, dim=1, dtype=torch.float32), _LARGEST_STATE)


def _limit(sizes: Tensor, most: float) -> Tensor:
    """Factors that bring `sizes` down to `most` times their median."""
    sizes = sizes.clamp(min=1e-30)
    return (most * sizes.median() / sizes).clamp(max=1)


def _intermediates(experts: Any, tiles: Iterable[Tile], gate_up: Tensor) -> Iterator[Tile]:
    for tile in tiles:
        products = tile.rows.float() @ gate_up[: len(tile.rows)].mT
        yield replace(tile, rows=activate(experts, products).to(tile.rows.dtype))


def _add_outputs(total: Tensor, tiles: list[Tile], down: Tensor) -> None:
    for tile in tiles:
        tokens, terms = tile.tokens.flatten(), (tile.weighted() @ down[: len(tile.rows)].mT).flatten(0, 1)
        if total.is_cpu:  # each device has one way to do this in a repeatable order
            total.index_add_(0, tokens, terms)
        else:
            total.index_put_((tokens,), terms, accumulate=True)


def _batch_size(experts: int, hidden: int, width: int, device: torch.device) -> int:
    """It depends on the card and not on what is free, so that a resumed run does the same sums."""
    budget = (
        _CPU_BYTES if device.type == "cpu" else torch.cuda.get_device_properties(device).total_memory // 4
    )
    each = 4 * (5 * max(hidden, width) ** 2 + 14 * hidden * width)
    return ceil_div(experts, ceil_div(experts, max(1, budget // each)))
