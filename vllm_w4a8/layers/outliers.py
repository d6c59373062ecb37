"""Lasting outlier channels: how weights predict them, and which activations they leave usable.

A token has one scale, which its largest channel sets. A channel's size is its weight in a norm, or the length
of the row that computes it. What counts is the ratio of the largest size to the median.
"""

import math
from dataclasses import dataclass, replace
from enum import Enum

import torch
from torch import Tensor

from ..kernels.quant_types import FP8, INT8
from ..kernels.weights import BLOCK_K, ByteWeight, Fp4Weight, NibbleWeight
from ..kernels.weights.fold import Groups

# The ratios at which an ordinary channel's rounding error is about 4% of its size. FP8's is never under 2.7%,
# and grows only once such channels are subnormal.
LIMITS = {INT8: 20.0, FP8: 10_000.0}
_LEAST_SHARE = 1 / 3  # of one expert's ratio that counts, among however many: a model can depend on that one

_CPU_CHUNK, _GPU_CHUNK = 2**20, 2**24  # weights measured at once


class Remedy(Enum):
    """The values are for the summary."""

    RESCALED = "rescaled channels"
    FP8 = "FP8 activations"
    WIDE = "16-bit activations"


@dataclass(frozen=True, order=True)
class Outlier:
    weighted: float = 0.0  # the ratio, less if few of the layer's experts have it; the limits are for this
    ratio: float = 0.0
    source: str = ""  # the module whose weights predict it
    in_scales: bool = False  # it is no channel: the source's FP4 scales are too uneven to fold into INT8

    @classmethod
    def in_scales_of(cls, source: str) -> "Outlier":
        return cls(LIMITS[INT8] + 1, source=source, in_scales=True)

    @classmethod
    def among(cls, sizes: Tensor, source: str) -> "Outlier":
        """The worst in sizes [K], or [E, K] for experts.

        Those share a type, and FP8 adds error to each that had no outlier. So their RMS counts.
        """
        each = ratios(sizes).amax(-1)
        worst, overall = each.max().item(), each.square().mean().sqrt().item()
        return cls(max(overall, worst * _LEAST_SHARE), worst, source)


def ratios(sizes: Tensor) -> Tensor:
    """Sizes [..., K] over the median of their row. Zeros are padding or pruned, and round exactly."""
    sizes = sizes.float().abs()
    return (sizes / sizes.where(sizes > 0, torch.nan).nanmedian(-1, keepdim=True).values).nan_to_num(0.0)


def with_bias(sizes: Tensor, bias: Tensor | None) -> Tensor:
    return sizes if bias is None or bias.shape != sizes.shape else sizes.hypot(bias.to(sizes))


def row_sizes(weight: NibbleWeight | ByteWeight | Tensor) -> Tensor:
    """The float32 lengths [..., N] of a weight's rows."""
    if isinstance(weight, ByteWeight):
        return row_sizes(weight.values) * weight.scales[..., 0]
    if isinstance(weight, Tensor):
        rows = weight.flatten(0, -2)
        return torch.cat([rows[chunk].float().norm(dim=-1) for chunk in _chunks(rows)]).view(
            weight.shape[:-1]
        )
    codes, scales = weight.codes.flatten(0, -2), weight.scales.flatten(0, -2)
    if isinstance(weight, Fp4Weight):
        flat = replace(weight, codes=codes, scales=scales, row_scales=weight.row_scales.flatten())
        return torch.cat([flat[chunk].dequantize().norm(dim=-1) for chunk in _chunks(codes)]).view_as(
            weight.row_scales
        )
    k, stored = weight.columns, weight.group_size
    size, lengths = BLOCK_K if stored >= k else math.gcd(stored, BLOCK_K), []
    for chunk in _chunks(codes):
        zeros = None if weight.zeros is None else weight.zeros.flatten(0, -2)[chunk]
        groups = Groups.cut(codes[chunk], scales[chunk], zeros, k, stored, size)
        lengths.append((groups.steps().float().norm(dim=-1) * groups.scales).norm(dim=-1))
    return torch.cat(lengths).view(weight.codes.shape[:-1])


def _chunks(rows: Tensor) -> list[slice]:
    """A small share of the matrix, so that the float32 copies add little to the peak of loading."""
    step = max(1, min(_CPU_CHUNK if rows.is_cpu else _GPU_CHUNK, rows.numel() // 8) // rows.shape[1])
    return [slice(start, start + step) for start in range(0, len(rows), step)]


def rescale_intermediate(gate_up: Tensor, down: Tensor) -> float:
    """Move powers of two from outsized up rows into their down columns, in float experts [E, N, K].

    That changes no product. A column grows only up to the median column: any more would move the outlier into
    the weights, which have fewer bits. Returns the largest ratio among the rescaled channels, or 0.
    """
    gate, up = row_sizes(gate_up).chunk(2, -1)
    found, largest = ratios(gate * up), 0.0
    for expert in (found > LIMITS[INT8]).any(-1).nonzero()[:, 0].tolist():
        ratio = found[expert]
        room = ratios(row_sizes(down[expert].T)).reciprocal()
        factors = ratio.minimum(room).log2().floor().clamp(min=0).exp2().where(ratio > LIMITS[INT8], 1.0)
        gate_up[expert, len(ratio) :] /= factors[:, None]
        down[expert] *= factors
        largest = max(largest, (ratio * (factors > 1)).max().item())
    return largest
