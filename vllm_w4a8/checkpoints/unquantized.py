"""BF16, FP16 and FP32 checkpoints, whose weights are rounded as they load."""

from functools import partial

import torch
from torch import Tensor

from ..kernels.weights import SYMMETRIC_ZERO, Int4Weight, ceil_div, pack_nibbles
from ..options import ACTIVATION_DTYPES, Options
from .scheme import Int8Weight, Kind, Role, Scheme, Site, Stored

GROUP_SIZE = 128
ATTENTION_BITS = 8

# Where the search tries putting a group's extreme value, in steps from zero. Beyond 8 it is clipped.
_REACHES = (7.0, 7.4, 7.7, 8.0, 8.3, 8.6, 9.0, 9.5, 10.2)
# Weights searched at once: what a CPU's cache holds, and enough to hide a GPU's launches.
_CPU_CHUNK, _GPU_CHUNK = 2**18, 2**23

_WEIGHT = Stored("weight", Role.FLOATS)


class UnquantizedReader:
    """INT4 where most of the weights are, and more bits where rounding costs the most accuracy."""

    def scheme(self, site: Site, options: Options) -> Scheme | None:
        if site.kind in (Kind.OTHER, Kind.ROUTER):
            return None
        holds_most_weights = site.kind is Kind.EXPERTS or (site.kind is Kind.MLP and not site.in_moe_model)
        bits = 4 if holds_most_weights else options.attention_bits or ATTENTION_BITS
        dtype = ACTIVATION_DTYPES[options.activations or "int8"]
        if bits == 4:
            size = options.group_size or GROUP_SIZE
            return Scheme((_WEIGHT,), 4, size, dtype, quantize=partial(quantize_int4, group_size=size))
        if bits == 8:
            return Scheme((_WEIGHT,), 8, None, dtype, quantize=partial(quantize_8bit, dtype=dtype))
        return None


def round_trip(
    weight: Tensor, bits: int = 4, group_size: int = GROUP_SIZE, activations: str = "int8"
) -> Tensor:
    """The float32 values that `weight` [..., N, K] has once the loader has rounded it to 4 or 8 bits.

    `group_size` matters to 4-bit weights only, and `activations` to 8-bit ones, which take that type.
    """
    if bits not in (4, 8):
        raise ValueError(f"weights are rounded to 4 or 8 bits, not {bits}")
    if bits == 4:
        return quantize_int4(weight, group_size).dequantize()
    return quantize_8bit(weight, ACTIVATION_DTYPES[activations]).dequantize()


@torch.no_grad()
def quantize_int4(weight: Tensor, group_size: int) -> Int4Weight:
    """Round `weight` [..., N, K] to symmetric INT4, searching for each group's best scale."""
    *leading, columns = weight.shape
    rows, groups = weight.reshape(-1, columns), ceil_div(columns, group_size)
    codes = rows.new_empty((len(rows), ceil_div(columns, 2)), dtype=torch.uint8)
    scales = rows.new_empty((len(rows), groups), dtype=torch.float32)
    for chunk in _chunks(rows):
        # Zeros that fill a partial group round exactly, so they do not sway its scale.
        padded = torch.nn.functional.pad(rows[chunk].float(), (0, groups * group_size - columns))
        steps, scales[chunk] = _search(padded.view(-1, groups, group_size))
        codes[chunk] = pack_nibbles(steps.flatten(1)[:, :columns].add_(SYMMETRIC_ZERO))
    return Int4Weight(codes.view(*leading, -1), scales.view(*leading, -1), None, group_size, columns)


@torch.no_grad()
def quantize_8bit(weight: Tensor, dtype: torch.dtype) -> Int8Weight:
    """Round `weight` [..., N, K] to INT8 or FP8, with each channel's largest value at the type's."""
    largest = torch.finfo(dtype).max if dtype.is_floating_point else torch.iinfo(dtype).max
    rows = weight.reshape(-1, weight.shape[-1])
    values = torch.empty_like(rows, dtype=dtype)
    scales = rows.new_empty((len(rows), 1), dtype=torch.float32)
    for chunk in _chunks(rows):
        floats = rows[chunk].float()
        scales[chunk] = _nonzero(floats.abs().amax(-1, keepdim=True)) / largest
        scaled = (floats / scales[chunk]).clamp_(-largest, largest)
        values[chunk] = (scaled if dtype.is_floating_point else scaled.round_()).to(dtype)
    return Int8Weight(values.view(weight.shape), scales.view(*weight.shape[:-1], 1))


def _search(groups: Tensor) -> tuple[Tensor, Tensor]:
    """Steps -8..7 [..., size] and scales [...] with the least squared error among those tried.

    A scale's sign puts the group's extreme value on the side that has eight steps. For given steps q the best
    scale is <q, w> / <q, q>, and it leaves an error of <w, w> - <q, w>^2 / <q, q>.
    """
    low, high = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
    size = -torch.where(high > -low, high, low)
    unit = groups / _nonzero(size)
    steps = torch.empty_like(unit)
    products, norms = unit.new_empty((2, len(_REACHES), *unit.shape[:-1]))
    for reach, product, norm in zip(_REACHES, products, norms, strict=True):
        torch.mul(unit, reach, out=steps).round_().clamp_(-8, 7)
        torch.linalg.vector_norm(steps, dim=-1, out=norm)
        torch.sum(steps.mul_(unit), -1, out=product)
    fits = products / _nonzero(norms)
    best = fits.max(0, keepdim=True).indices
    step = (fits / _nonzero(norms)).gather(0, best)[0]
    torch.div(unit, _nonzero(step)[..., None], out=steps).round_().clamp_(-8, 7)
    return steps, step * size[..., 0]


def _nonzero(divisor: Tensor) -> Tensor:
    return torch.where(divisor == 0, 1.0, divisor)


def _chunks(rows: Tensor) -> list[slice]:
    """An eighth of the matrix at most, so that its float32 copies take no more memory than the matrix."""
    step = max(1, min(_CPU_CHUNK if rows.is_cpu else _GPU_CHUNK, rows.numel() // 8) // rows.shape[1])
    return [slice(start, start + step) for start in range(0, len(rows), step)]
