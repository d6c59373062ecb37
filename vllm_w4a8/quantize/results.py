"""Turns solutions into the checkpoint's tensors and the report's rows."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..checkpoints.smoothing import Factors
from .gptq import Solution
from .grids import Grid
from .moments import Moments

ALL_ROWS = slice(None)


@dataclass
class Result:
    tensors: dict[str, Tensor] = field(default_factory=dict)  # on the CPU, by their names in the checkpoint
    modules: list[dict[str, Any]] = field(default_factory=list)  # the report's rows
    smoothing: Factors = field(default_factory=dict)

    def store(self, names: list[str], solution: Solution, grid: Grid, rows: slice = ALL_ROWS) -> None:
        """Add some rows of each matrix, as the module of that name."""
        for key, tensors in grid.store(solution.steps[:, rows], solution.scales.of_rows(rows)).items():
            self.add(names, key, tensors)

    def add(self, names: list[str], key: str, tensors: Tensor) -> None:
        tensors = tensors.to("cpu", copy=True, memory_format=torch.contiguous_format)
        self.tensors |= {f"{name}.{key}": tensor for name, tensor in zip(names, tensors, strict=True)}

    def report(self, name: str, tallies: list[Tensor], **more: int) -> None:
        error, energy, failed = torch.stack(tallies).sum(0).tolist()
        share = round(error / energy, 7) if energy else 0.0
        self.modules.append({"name": name, "error": share, "failed_factorizations": int(failed)} | more)


def tally(moments: Moments, weight: Tensor, solution: Solution, rows: slice = ALL_ROWS) -> Tensor:
    """The squared error of the output, the squared output, and the failed factorizations."""
    parts = moments.energy(weight, solution.weight[:, rows]), moments.energy(weight), solution.failed.float()
    return torch.stack(parts).sum(1)
