"""Holds the version that an asymmetric GPTQ checkpoint declares against its values.

Weights are as often negative as positive, so code less zero point averages 0. Under the wrong version it
averages a whole step. One row or matrix may lean that far by itself, as a router can, so medians decide.
"""

from bisect import bisect_left
from collections import defaultdict
from dataclasses import replace
from itertools import accumulate
from statistics import median
from typing import NamedTuple

import torch
from torch import Tensor

from ..errors import refuse
from .formats.gptq import TRUSTED, Zeros, zeros_of
from .formats.packing import fields_along_rows
from .scheme import Delegated, Matrix, Scheme

_ROWS = 32  # of each matrix; their zero points fill whole words at any width
_MOST_BITS = 4  # a finer step is lost in the weights' own mean
_FEWEST_WEIGHTS = 1024  # the mean of so many is within 0.1 of a step


class _Rows(NamedTuple):
    means: list[float]
    length: int


class VersionCheck:
    """It sees the tensors of one load, in any order."""

    def __init__(self) -> None:
        self.halves: dict[str, dict[str, _Rows]] = defaultdict(dict)  # of modules that have come in part
        self.shifts: dict[bool, list[tuple[float, int]]] = defaultdict(list)  # by version, with their weights

    def see(self, scheme: Scheme | Delegated | None, module: str, leaf: str, words: Tensor) -> None:
        zeros = zeros_of(scheme) if leaf in ("qweight", "qzeros") else None
        if zeros is None or zeros.symmetric or zeros.trusted or zeros.bits > _MOST_BITS:
            return
        if words.dtype != torch.int32 or words.ndim != 2 or not words.numel():  # the layer refuses it
            return
        self.halves[module][leaf] = _codes(zeros, words) if leaf == "qweight" else _zero_points(zeros, words)
        if len(self.halves[module]) == 2:
            found = self.halves.pop(module)
            steps = [a - b for a, b in zip(found["qweight"].means, found["qzeros"].means, strict=False)]
            self.shifts[zeros.less_one].append((median(steps), len(steps) * found["qweight"].length))

    def conclude(self) -> None:
        for less_one, shifts in self.shifts.items():
            labelled, likely, step = ("gptq", "gptq_v2", -1) if less_one else ("gptq_v2", "gptq", 1)
            if sum(n for _, n in shifts) >= _FEWEST_WEIGHTS and abs((shift := _median(shifts)) - step) < 0.5:
                refuse(
                    f"{likely}'s zero points, labelled {labelled}: its weights average {shift:+.2f} steps",
                    f'Set "checkpoint_format" to "{likely}", or correct AutoRound\'s "packing_format". '
                    f'If the label is right, add "{TRUSTED}": true beside it.',
                )


def _codes(zeros: Zeros, words: Tensor) -> _Rows:
    codes = fields_along_rows(words[:, :_ROWS], zeros.bits, len(words) * 32 // zeros.bits)
    return _Rows(codes.float().mean(0).tolist(), len(codes))


def _zero_points(zeros: Zeros, words: Tensor) -> _Rows:
    words = words[:, : zeros.bits]
    points = replace(zeros, trusted=True)(words.T, Matrix(words.shape[1] * 32 // zeros.bits, 1, 1))
    return _Rows(points.float().mean(1).tolist(), len(words))


def _median(shifts: list[tuple[float, int]]) -> float:
    """Each matrix counts by the weights that were read of it."""
    values, weights = zip(*sorted(shifts), strict=True)
    return values[bisect_left(list(accumulate(weights)), sum(weights) / 2)]
