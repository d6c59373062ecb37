"""One description of a quantized tensor, for weights and activations alike."""

from dataclasses import dataclass
from typing import NamedTuple

import torch


@dataclass(frozen=True)
class Element:
    """The type of one value."""

    bits: int
    floating: bool

    def __str__(self) -> str:
        return f"{'FP' if self.floating else 'INT'}{self.bits}"

    @property
    def dtype(self) -> torch.dtype:
        """PyTorch's type, for the elements that fill a byte."""
        if self.bits != 8:
            raise ValueError(f"{self} is no type of one byte")
        return torch.float8_e4m3fn if self.floating else torch.int8

    @property
    def largest(self) -> float:
        return torch.finfo(self.dtype).max if self.floating else 2.0 ** (self.bits - 1) - 1

    @staticmethod
    def of(dtype: torch.dtype) -> "Element":
        if dtype not in (torch.int8, torch.float8_e4m3fn):
            raise ValueError(f"quantized values are int8 or float8_e4m3fn, not {dtype}")
        return FP8 if dtype.is_floating_point else INT8


INT4, INT8, FP4, FP8 = Element(4, False), Element(8, False), Element(4, True), Element(8, True)


class GroupShape(NamedTuple):
    """The values of a matrix [N or M, K] that share a scale. None is the whole axis."""

    rows: int | None
    k: int | None


PER_TENSOR = GroupShape(None, None)
PER_ROW = GroupShape(1, None)  # a weight's output channel, or a token


@dataclass(frozen=True)
class QuantType:
    """value = element * scale, with one scale for each group."""

    element: Element
    group: GroupShape = PER_ROW
    scale_dtype: torch.dtype = torch.float32

    @classmethod
    def grouped(cls, element: Element, size: int | None) -> "QuantType":
        """With a scale for each `size` values of a row, or for the whole row."""
        return cls(element, GroupShape(1, size))

    @property
    def static(self) -> bool:
        """For activations: one calibrated scale serves every token."""
        return self.group == PER_TENSOR

    @property
    def name(self) -> str:
        return {MXFP4: "MXFP4", NVFP4: "NVFP4"}.get(self, str(self.element))


MXFP4 = QuantType(FP4, GroupShape(1, 32), torch.float8_e8m0fnu)
NVFP4 = QuantType(FP4, GroupShape(1, 16), torch.float8_e4m3fn)  # times one float32 for the matrix
BLOCK_FP8_INPUT = QuantType.grouped(FP8, 128)
