"""The forms of a weight: as readers deliver it, and as the ops take it."""

import functools
import sys
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..quant_types import FP4, INT4, MXFP4, QuantType
from ..utils import ceil_div, round_up

BLOCK_N = 64  # output channels in one block of the packed layout
BLOCK_K = 128  # input channels in one block
SYMMETRIC_ZERO = 8
FP4_SIGN, FP4_STEPS = 8, (0, 1, 2, 3, 4, 6, 8, 12)  # a code's other bits choose one of these halves


def pack_nibbles(codes: Tensor) -> Tensor:
    """Codes 0..15 of shape [..., K] to uint8 [..., ceil(K / 2)], the first column in the low nibble."""
    codes = codes.to(torch.uint8)
    if codes.shape[-1] % 2:
        codes = torch.nn.functional.pad(codes, (0, 1))
    return codes[..., 0::2] | (codes[..., 1::2] << 4)


def unpack_nibbles(packed: Tensor, columns: int | None = None) -> Tensor:
    """The inverse of `pack_nibbles`, cut to `columns`."""
    return torch.stack((packed & 15, packed >> 4), -1).flatten(-2)[..., :columns]


def fp4_steps(codes: Tensor) -> Tensor:
    """Twice the values of FP4 codes, one in each byte, as float32."""
    steps = torch.tensor(FP4_STEPS, dtype=torch.float32, device=codes.device)
    return torch.cat((steps, -steps)).index_select(0, codes.flatten().int()).view(codes.shape)


def _check_shapes(codes: Tensor, columns: int, group_size: int, **grouped: Tensor | None) -> None:
    if codes.dtype != torch.uint8 or codes.shape[-1] != ceil_div(columns, 2):
        raise ValueError(
            f"{columns} columns need uint8 codes {ceil_div(columns, 2)} wide, "
            f"not {codes.dtype} {tuple(codes.shape)}"
        )
    wanted = (*codes.shape[:-1], ceil_div(columns, group_size))
    for name, tensor in grouped.items():
        if tensor is not None and tensor.shape != wanted:
            raise ValueError(f"the {name} must have shape {wanted}, not {tuple(tensor.shape)}")


@dataclass(frozen=True)
class Int4Weight:
    """INT4's canonical form: weight[n, k] = (code[n, k] - zero[n, g]) * scale[n, g], g = k // group_size.

    Any leading dimension counts experts. The last group may be partial.
    """

    codes: Tensor  # uint8 [..., N, ceil(K / 2)], see `pack_nibbles`
    scales: Tensor  # floating point [..., N, ceil(K / group_size)], of either sign
    zeros: Tensor | None  # uint8 of the scales' shape; None means 8 everywhere
    group_size: int  # a multiple of 32, or at least `columns` for one scale per channel
    columns: int

    def __post_init__(self) -> None:
        if self.group_size <= 0 or (self.group_size % 32 and self.group_size < self.columns):
            raise ValueError(f"the group size must be a multiple of 32, not {self.group_size}")
        _check_shapes(self.codes, self.columns, self.group_size, scales=self.scales, zeros=self.zeros)

    def __getitem__(self, index: Any) -> "Int4Weight":
        """Some of its experts or rows."""
        zeros = None if self.zeros is None else self.zeros[index]
        return replace(self, codes=self.codes[index], scales=self.scales[index], zeros=zeros)

    @property
    def type(self) -> QuantType:
        return QuantType.grouped(INT4, self.group_size)

    @property
    def rows(self) -> int:
        return self.codes.shape[-2]

    def dequantize(self) -> Tensor:
        """The float32 weight [..., N, K]."""
        group = torch.arange(self.columns, device=self.codes.device) // self.group_size
        zeros = SYMMETRIC_ZERO if self.zeros is None else self.zeros[..., group].float()
        return (unpack_nibbles(self.codes, self.columns).float() - zeros) * self.scales[..., group].float()


@dataclass(frozen=True)
class Fp4Weight:
    """FP4's canonical form: weight[n, k] = value(code[n, k]) * scale[n, k // group_size] * row_scale[n].

    Any leading dimension counts experts. The last group may be partial.
    """

    codes: Tensor  # uint8 [..., N, ceil(K / 2)], see `pack_nibbles`
    scales: Tensor  # uint8 [..., N, ceil(K / group_size)]: the bits of `type.scale_dtype`, with no sign
    row_scales: Tensor  # float32 [..., N], not negative
    type: QuantType  # MXFP4 or NVFP4
    columns: int

    def __post_init__(self) -> None:
        _check_shapes(self.codes, self.columns, self.group_size, scales=self.scales)
        _check_shapes(self.codes, self.columns, self.columns, row_scales=self.row_scales[..., None])

    def __getitem__(self, index: Any) -> "Fp4Weight":
        """Some of its experts or rows."""
        return replace(
            self, codes=self.codes[index], scales=self.scales[index], row_scales=self.row_scales[index]
        )

    @property
    def rows(self) -> int:
        return self.codes.shape[-2]

    @property
    def group_size(self) -> int:
        assert self.type.group.k is not None
        return self.type.group.k

    def check_scales(self) -> None:
        check_scale_bytes(self.scales, self.type)
        if not ((self.row_scales >= 0) & self.row_scales.isfinite()).all():
            raise ValueError("the weight's row scales hold NaN, infinity or a negative number")

    def dequantize(self) -> Tensor:
        """The float32 weight [..., N, K]."""
        scales = self.scales.view(self.type.scale_dtype).float() * (self.row_scales[..., None] / 2)
        steps = fp4_steps(unpack_nibbles(self.codes, self.columns))
        return steps.mul_(scales.repeat_interleave(self.group_size, -1)[..., : self.columns])


def check_scale_bytes(scales: Tensor, kind: QuantType) -> None:
    """Those of FP4's groups."""
    if scales.numel() and scales.max() >= (255 if kind == MXFP4 else 127):
        raise ValueError("the scales hold NaN" + ("" if kind == MXFP4 else " or a negative number"))


NibbleWeight = Int4Weight | Fp4Weight


@dataclass(frozen=True)
class ByteWeight:
    """A weight of one byte an element, INT8 or FP8: weight[n, k] = values[n, k] * scales[n]."""

    values: Tensor  # [N, K]
    scales: Tensor  # float32 [N, 1]

    def dequantize(self) -> Tensor:
        return self.values.float() * self.scales


@dataclass(frozen=True, kw_only=True, eq=False)
class WeightFormat:
    """All that the ops know about a prepared weight [experts, N, K] besides its tensors."""

    experts: int
    n: int  # gate and up together if `gated`
    k: int
    weight: QuantType  # in the kernels' groups: of 32, 64 or 128 for INT4
    activation: QuantType  # the layout depends on its element alone
    gated: bool
    backend: str  # the name of what multiplies it; see `backends`
    exact: bool  # the group scales are not folded, so partial sums are scaled group by group
    batch_invariant: bool  # a token's result must have the same bits in any batch

    @functools.cached_property
    def _text(self) -> str:
        """Formats are compared on every call, and one interned string is faster than nested fields."""
        return sys.intern(repr(self))

    def __hash__(self) -> int:
        return hash(self._text)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, WeightFormat) and self._text == other._text

    @property
    def group_size(self) -> int:
        assert self.weight.group.k is not None
        return self.weight.group.k

    @property
    def scale_words(self) -> int:
        """For each row of a block; see `pack`."""
        return BLOCK_K // self.group_size // (2 if self.weight.element == FP4 else 1)

    @property
    def word_dtype(self) -> torch.dtype:
        return torch.int32 if self.exact and self.weight.element == INT4 else torch.int16

    @property
    def allows_split_k(self) -> bool:
        """Integer sums are exact in any order. A float sum's bits depend on how K is divided."""
        return not (self.batch_invariant and self.activation.element.floating)

    @property
    def padded_n(self) -> int:
        return round_up(self.n, BLOCK_N)

    @property
    def padded_k(self) -> int:
        return round_up(self.k, BLOCK_K)

    @property
    def packed_bytes(self) -> int:
        """The size in the layout of the GPU back ends."""
        scale_bytes = self.padded_k // BLOCK_K * self.scale_words * self.word_dtype.itemsize
        return (
            self.experts * self.padded_n * (self.padded_k * self.weight.element.bits // 8 + scale_bytes + 4)
        )


LayerFormats = tuple[WeightFormat, ...]  # of a dense weight, or of the experts' gate/up and down weights


@dataclass(frozen=True)
class KernelWeight:
    """A weight made by `ops.prepare`. Every tensor is contiguous and has the experts first.

    `pack` describes the tensors for the GPU back ends, and `reference` those for PyTorch.
    """

    values: Tensor
    group_scales: Tensor
    channel_scales: Tensor
    format: WeightFormat

    @property
    def tensors(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.values, self.group_scales, self.channel_scales
