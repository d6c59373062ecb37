"""The two forms of a weight: as readers deliver it, and as the ops take it."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

BLOCK_ROWS = 64  # output channels in one block of the packed layout
BLOCK_COLUMNS = 128  # input channels in one block
SYMMETRIC_ZERO = 8


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, b: int) -> int:
    return ceil_div(a, b) * b


def pack_nibbles(codes: Tensor) -> Tensor:
    """Codes 0..15 of shape [..., K] to uint8 [..., ceil(K / 2)], the first column in the low nibble."""
    codes = codes.to(torch.uint8)
    if codes.shape[-1] % 2:
        codes = torch.nn.functional.pad(codes, (0, 1))
    return codes[..., 0::2] | (codes[..., 1::2] << 4)


def unpack_nibbles(packed: Tensor, columns: int | None = None) -> Tensor:
    """The inverse of `pack_nibbles`, cut to `columns`."""
    return torch.stack((packed & 15, packed >> 4), -1).flatten(-2)[..., :columns]


@dataclass(frozen=True)
class Int4Weight:
    """The canonical form: weight[n, k] = (code[n, k] - zero[n, g]) * scale[n, g], g = k // group_size.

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
        if self.codes.dtype != torch.uint8 or self.codes.shape[-1] != ceil_div(self.columns, 2):
            raise ValueError(
                f"{self.columns} columns need uint8 codes {ceil_div(self.columns, 2)} wide, "
                f"not {self.codes.dtype} {tuple(self.codes.shape)}"
            )
        wanted = (*self.codes.shape[:-1], ceil_div(self.columns, self.group_size))
        for name, tensor in (("scales", self.scales), ("zeros", self.zeros)):
            if tensor is not None and tensor.shape != wanted:
                raise ValueError(f"the {name} must have shape {wanted}, not {tuple(tensor.shape)}")

    @property
    def rows(self) -> int:
        return self.codes.shape[-2]

    def dequantize(self) -> Tensor:
        """The float32 weight [..., N, K]."""
        group = torch.arange(self.columns, device=self.codes.device) // self.group_size
        zeros = SYMMETRIC_ZERO if self.zeros is None else self.zeros[..., group].float()
        return (unpack_nibbles(self.codes, self.columns).float() - zeros) * self.scales[..., group].float()


@dataclass(frozen=True)
class WeightFormat:
    """All that the ops know about a prepared weight besides its tensors."""

    experts: int
    rows: int  # gate and up together if `gated`
    columns: int
    group_size: int  # 32, 64 or 128
    dtype: torch.dtype  # of the activations that it meets
    gated: bool
    backend: str  # what multiplies it: "hopper" (CUDA C++), "triton" or "reference" (PyTorch)
    exact: bool  # folding would harm it, so partial sums are scaled group by group
    fold_error: float = field(compare=False)  # squared error that folding adds, as a share of rounding's own

    @property
    def reference(self) -> bool:
        return self.backend == "reference"

    @property
    def padded_rows(self) -> int:
        return round_up(self.rows, BLOCK_ROWS)

    @property
    def padded_columns(self) -> int:
        return round_up(self.columns, BLOCK_COLUMNS)

    @property
    def packed_bytes(self) -> int:
        """The size in the Triton layout."""
        scale_bytes = self.padded_columns // self.group_size * (4 if self.exact else 2)
        return self.experts * self.padded_rows * (self.padded_columns // 2 + scale_bytes + 4)


@dataclass(frozen=True)
class KernelWeight:
    """A weight made by `ops.prepare`. Every tensor is contiguous and has the experts first.

    `layout` describes the tensors for Triton, and `reference` those for PyTorch.
    """

    values: Tensor
    group_scales: Tensor
    channel_scales: Tensor
    format: WeightFormat

    @property
    def tensors(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.values, self.group_scales, self.channel_scales
