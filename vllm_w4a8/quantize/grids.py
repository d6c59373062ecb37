"""The values that a weight may take: steps on a grid, times a scale for each group of a row."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import ClassVar, Protocol

import torch
from compressed_tensors.compressors.nvfp4.helpers import pack_fp4_to_uint8
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
from compressed_tensors.quantization import QuantizationArgs, preset_name_to_scheme
from torch import Tensor

from ..kernels.quant_types import FP4, FP8, INT4, Element
from ..kernels.weights.rtn import Ranges

# Weights searched at once: what a CPU's cache holds, and enough to hide a GPU's launches.
_CPU_CHUNK, _GPU_CHUNK = 2**17, 2**26
_SPAN = 15.4  # steps in a group's range. Past 15, its ends are clipped
_LARGEST_FOLDED = 116  # units in a row's largest weight, so that larger scales than its own fit INT8 too


@dataclass(frozen=True)
class Scales:
    """A group's scale is `groups` [E, N, G] over its matrix's `divisors` [E].

    A weight is its scale times its step plus its group's shift, a whole number.
    """

    groups: Tensor
    divisors: Tensor
    shifts: Tensor | None = None

    def of_rows(self, rows: slice) -> "Scales":
        return Scales(
            self.groups[:, rows], self.divisors, None if self.shifts is None else self.shifts[:, rows]
        )

    def values(self) -> Tensor:
        return self.groups / self.divisors[:, None, None]


class Grid(Protocol):
    format: ClassVar[str]  # compressed-tensors' name for how it is stored
    element: ClassVar[Element]  # tells the Triton kernel which `nearest` to compute

    @property
    def group_size(self) -> int: ...

    def nearest(self, x: Tensor) -> Tensor:
        """The nearest steps. It may overwrite `x`."""

    def search(self, weight: Tensor, importance: Tensor) -> Scales:
        """Scales, never zero, for `weight` [E, N, K]. A column's squared error costs `importance` [E, K]."""

    def arguments(self) -> QuantizationArgs:
        """Its description in the checkpoint's config."""

    def store(self, steps: Tensor, scales: Scales) -> dict[str, Tensor]:
        """The checkpoint's tensors for steps [E, N, K], by name, each with the matrices first."""


@dataclass(frozen=True)
class Int4:
    """Steps -8..7. A row's scales are whole multiples of one unit, so the kernels fold them with no error.

    A scale's sign puts its group's extreme value on the side with eight steps. Multiples run from -15 to 16,
    because -8 * -16 is not an INT8. Units have four significant bits, so that 16-bit scales are exact.
    """

    group_size: int
    dtype: torch.dtype  # of the stored scales
    format: ClassVar[str] = "pack-quantized"
    element: ClassVar[Element] = INT4

    def nearest(self, x: Tensor) -> Tensor:
        return x.add_(0.5).floor_().clamp_(-8, 7)

    def search(self, weight: Tensor, importance: Tensor) -> Scales:
        groups = _grouped(weight, self.group_size)
        low, high = groups.amin(-1), groups.amax(-1)
        wanted = -torch.where(high > -low, high, low) / 8
        unit = self._unit(wanted.abs().amax(-1, keepdim=True) / 16)
        signed_unit, top = torch.where(wanted < 0, -unit, unit), torch.where(wanted < 0, 15.0, 16.0)
        nearest = (wanted / signed_unit).round()
        candidates = (
            (nearest + shift).clamp(min=1).minimum(top) * signed_unit for shift in (0, 1, -1, -2, -3)
        )
        best, _ = _best(groups, importance, candidates, self.nearest)
        return Scales(best, weight.new_ones(len(weight)))

    def _unit(self, least: Tensor) -> Tensor:
        mantissa, exponent = torch.frexp(least.clamp(min=smallest_scale(self.dtype)))
        return torch.ldexp((mantissa * 16).ceil() / 16, exponent)

    def arguments(self) -> QuantizationArgs:
        return QuantizationArgs(num_bits=4, type="int", strategy="group", group_size=self.group_size)

    def store(self, steps: Tensor, scales: Scales) -> dict[str, Tensor]:
        return {
            "weight_packed": pack_to_int32(steps.flatten(0, 1).to(torch.int8), 4).unflatten(
                0, steps.shape[:2]
            ),
            "weight_scale": scales.groups.to(self.dtype),
            "weight_shape": torch.tensor(steps.shape[1:]).expand(len(steps), 2),
        }


@dataclass(frozen=True)
class ShiftedInt4(Int4):
    """With a zero point, which centres the steps on a group's range. Scales are positive."""

    def search(self, weight: Tensor, importance: Tensor) -> Scales:
        groups = _grouped(weight, self.group_size)
        ranges = Ranges.of(groups)
        unit = self._unit(ranges.largest() / _LARGEST_FOLDED)
        nearest = ((ranges.high - ranges.low) / _SPAN / unit).round()
        candidates, zeros = ranges.levels(unit, nearest, nearest + 1, nearest - 1)
        best, shift = _best(groups, importance, candidates, self.nearest, 8 - zeros)
        return Scales(best, weight.new_ones(len(weight)), shift)

    def arguments(self) -> QuantizationArgs:
        fields = {"strategy": "group", "group_size": self.group_size, "symmetric": False}
        return QuantizationArgs(num_bits=4, type="int", **fields)

    def store(self, steps: Tensor, scales: Scales) -> dict[str, Tensor]:
        assert scales.shifts is not None
        zeros = pack_to_int32(scales.shifts.mT.flatten(0, 1).neg().to(torch.int8), 4)  # along the rows
        return super().store(steps, scales) | {"weight_zero_point": zeros.unflatten(0, (len(steps), -1)).mT}


@dataclass(frozen=True)
class NvFp4:
    """E2M1 steps, an FP8 scale for 16 weights, and a float32 divisor for the projections that vLLM fuses."""

    group_size: int = 16
    format: ClassVar[str] = "nvfp4-pack-quantized"
    element: ClassVar[Element] = FP4

    def nearest(self, x: Tensor) -> Tensor:
        size = x.abs().clamp_(max=6)
        gap = (size / 2).floor_().clamp_(0.5, 2)  # 0.5 below 2, 1 below 4, then 2
        return size.div_(gap).add_(0.5).floor_().mul_(gap).copysign_(x)

    def search(self, weight: Tensor, importance: Tensor) -> Scales:
        groups = _grouped(weight, self.group_size)
        extremes = groups.abs().amax(-1)
        divisors = (6 * FP8.largest / extremes.amax((1, 2)).clamp(min=1e-20))[:, None, None]

        def stored(scales: Tensor) -> Tensor:
            return (scales * divisors).clamp(2.0**-9, FP8.largest).to(FP8.dtype).float()

        candidates = (stored(extremes / reach) / divisors for reach in (6, 6.5, 5.5, 5, 4.4, 4))
        best, _ = _best(groups, importance, candidates, self.nearest)
        return Scales(stored(best), divisors.flatten())

    def arguments(self) -> QuantizationArgs:
        return preset_name_to_scheme("NVFP4A16", []).weights

    def store(self, steps: Tensor, scales: Scales) -> dict[str, Tensor]:
        return {
            "weight_packed": pack_fp4_to_uint8(steps.flatten(0, 1).bfloat16()).unflatten(0, steps.shape[:2]),
            "weight_scale": scales.groups.to(FP8.dtype),
            "weight_global_scale": scales.divisors[:, None],
        }


def smallest_scale(dtype: torch.dtype) -> float:
    """It still has four significant bits."""
    return 2.0**-21 if dtype == torch.float16 else 2.0**-100


def _grouped(x: Tensor, size: int) -> Tensor:
    """[..., K] as [..., G, size]. The zeros that fill a partial group round exactly."""
    if x.shape[-1] % size:
        x = torch.nn.functional.pad(x, (0, -x.shape[-1] % size))
    return x.unflatten(-1, (-1, size))


def _best(
    groups: Tensor,
    importance: Tensor,
    candidates: Iterable[Tensor],
    nearest: Callable[[Tensor], Tensor],
    shifts: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """For each of `groups` [E, N, G, size], the candidate scale [E, N, G] with the least weighted error.

    Also its shift, if the candidates have `shifts`.
    """
    scales, costs = torch.stack(list(candidates)), _grouped(importance, groups.shape[-1])[:, None]
    errors = torch.empty_like(scales)
    step = max(1, (_CPU_CHUNK if groups.is_cpu else _GPU_CHUNK) // groups[:, 0].numel())
    for first in range(0, groups.shape[1], step):
        rows = slice(first, first + step)
        part = groups[:, rows].contiguous()
        for index, scale in enumerate(scales[:, :, rows, :, None]):
            moved = part if shifts is None else part.addcmul(shifts[index, :, rows, :, None], scale, value=-1)
            errors[index, :, rows] = (
                nearest(moved / scale).mul_(scale).sub_(moved).square_().mul_(costs).sum(-1)
            )
    best = errors.min(0, keepdim=True).indices
    return scales.gather(0, best)[0], None if shifts is None else shifts.gather(0, best)[0]
