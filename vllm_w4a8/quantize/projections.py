"""Calibrates and rounds one step of a layer. Its modules are left holding the rounded weights."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..kernels.weights import ceil_div
from . import gptq, routed
from .grids import Grid, Scales
from .model import Layer
from .moments import Moments, peaks_of
from .plan import Step
from .static_inputs import input_scales, smoothing

_CPU_BYTES = 2**29  # for the experts that are solved at once; a GPU gives a quarter of its memory


@dataclass
class Result:
    tensors: dict[str, Tensor] = field(default_factory=dict)  # on the CPU, by their names in the checkpoint
    modules: list[dict[str, Any]] = field(default_factory=list)  # the report's rows


def quantize_linears(layer: Layer, step: Step, stored: list[str], grid: Grid, static: str | None) -> Result:
    """Linears with one input are one matrix. `stored` has their names in the checkpoint."""
    weights = [layer.module.get_parameter(f"{name}.weight").data for name in step.names]
    weight = torch.cat(weights)[None]
    moments = Moments(1, weight.shape[-1], weight.device)
    for x, *_ in layer.inputs_of(step.names[0]):
        moments.add(x.flatten(0, -2).float()[None])
    solution = gptq.solve(weight, moments.hessian(), grid)
    result, first = Result(), 0
    for name, part in zip(stored, weights, strict=True):
        rows = slice(first, first := first + len(part))
        result.tensors |= _stored([name], solution, rows, grid)
        if static and step.norm:
            result.tensors[f"{name}.input_scale"] = input_scales(moments.peaks.amax(1), static)[0].cpu()
        result.modules.append(_row(name, [_tally(moments, part[None], solution, rows)]))
        part.copy_(solution.weight[0, rows])
    return result


def quantize_experts(
    layer: Layer, step: Step, stored: str, leaves: tuple[str, str, str], grid: Grid, static: str | None
) -> Result:
    """Gate and up are one matrix for each expert. Down is calibrated on what the rounded gate and up make."""
    experts: Any = layer.module.get_submodule(step.names[0])
    count, hidden, width = experts.down_proj.shape
    x, ids, gains = (torch.cat(parts) for parts in zip(*layer.inputs_of(step.names[0]), strict=True))
    pooled = Moments(1, hidden, x.device)
    for part in x.split(2**14):
        pooled.add(part.float()[None])

    def intermediates(batch: routed.Batch, gate_up: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        for rows, weights in batch.tiles():
            gate, up = (rows @ gate_up[: len(rows)].mT).chunk(2, -1)
            yield experts.act_fn(gate) * up, weights

    result, down_peaks = Result(), x.new_zeros(count, dtype=torch.float32)
    loads: list[int] = []
    tallies: tuple[list[Tensor], list[Tensor]] = [], []
    for batch in routed.batches(x, ids, gains, count, _batch_size(count, hidden, width, x.device)):
        gate_up, down = experts.gate_up_proj[batch.experts].float(), experts.down_proj[batch.experts].float()
        if static == "int8":
            peaks = torch.zeros_like(down[:, 0])
            for rows, _ in intermediates(batch, gate_up):
                peaks[: len(rows)] = peaks[: len(rows)].maximum(peaks_of(rows))
            divisors = smoothing(peaks)
            gate_up[:, width:] /= divisors[:, :, None]
            down *= divisors[:, None]

        first, tally = _solve(gate_up, batch.tiles(), pooled, grid)[:2]
        second, down_tally, down_peaks[batch.experts] = _solve(
            down, intermediates(batch, first.weight), None, grid
        )
        experts.gate_up_proj[batch.experts] = first.weight.to(x.dtype)
        experts.down_proj[batch.experts] = second.weight.to(x.dtype)
        tallies[0].append(tally)
        tallies[1].append(down_tally)
        loads += batch.counts
        members = batch.experts.tolist()
        parts = (first, slice(width)), (first, slice(width, None)), (second, slice(None))
        for leaf, (solution, span) in zip(leaves, parts, strict=True):
            result.tensors |= _stored([f"{stored}.{e}.{leaf}" for e in members], solution, span, grid)
        del first, second, parts, solution

    if static:
        shared = input_scales(pooled.peaks.amax(1), static).expand(count, 1)
        for leaf, scales in zip(leaves, (shared, shared, input_scales(down_peaks, static)), strict=True):
            result.tensors |= {
                f"{stored}.{e}.{leaf}.input_scale": s.clone() for e, s in enumerate(scales.cpu())
            }
    routing = {
        "fewest_tokens": min(loads),
        "experts_without_tokens": loads.count(0),
        "thin_experts": sum(0 < load < hidden for load in loads),
    }
    result.modules = [_row(f"{stored}.gate_up", tallies[0]) | routing, _row(f"{stored}.down", tallies[1])]
    return result


def _solve(
    weight: Tensor, tiles: Iterator[tuple[Tensor, Tensor]], pooled: Moments | None, grid: Grid
) -> tuple[gptq.Solution, Tensor, Tensor]:
    """The solution, its tally, and each expert's largest input."""
    moments = Moments(len(weight), weight.shape[-1], weight.device)
    for rows, gains in tiles:
        moments.add(rows, gains)
    solution = gptq.solve(weight, moments.hessian(pooled), grid)
    return solution, _tally(moments, weight, solution, slice(None)), moments.peaks.amax(1)


def _batch_size(experts: int, hidden: int, width: int, device: torch.device) -> int:
    """It depends on the card and not on what is free, so that a resumed run does the same sums."""
    budget = (
        _CPU_BYTES if device.type == "cpu" else torch.cuda.get_device_properties(device).total_memory // 4
    )
    each = 4 * (5 * max(hidden, width) ** 2 + 14 * hidden * width)
    return ceil_div(experts, ceil_div(experts, max(1, budget // each)))


def _stored(names: list[str], solution: gptq.Solution, rows: slice, grid: Grid) -> dict[str, Tensor]:
    scales = Scales(solution.scales.groups[:, rows], solution.scales.divisors)
    return {
        f"{name}.{key}": tensor.clone(memory_format=torch.contiguous_format)
        for key, tensors in grid.store(solution.steps[:, rows], scales).items()
        for name, tensor in zip(names, tensors.cpu(), strict=True)
    }


def _tally(moments: Moments, weight: Tensor, solution: gptq.Solution, rows: slice) -> Tensor:
    """The squared error of the output, the squared output, and the failed factorizations."""
    parts = moments.energy(weight, solution.weight[:, rows]), moments.energy(weight), solution.failed.float()
    return torch.stack(parts).sum(1)


def _row(name: str, tallies: list[Tensor]) -> dict[str, Any]:
    error, energy, failed = torch.stack(tallies).sum(0).tolist()
    return {
        "name": name,
        "error": round(error / energy, 7) if energy else 0.0,
        "failed_factorizations": int(failed),
    }
