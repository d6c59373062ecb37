"""What a reader tells the loader: which tensors a layer has on disk, and how they become canonical."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Protocol

import torch
from torch import Tensor

from ..kernels.weights import Int4Weight
from ..options import Options

Renamer = Callable[[str], str]


class Kind(Enum):
    """The job of a layer. The values are the names in the start-up summary."""

    EXPERTS = "routed experts"
    SHARED_EXPERTS = "shared experts"
    MLP = "MLP"
    ATTENTION = "attention"
    ROUTER = "routers"
    OTHER = "other linears"


@dataclass(frozen=True)
class Site:
    """One of vLLM's layers, as a reader needs to know it."""

    name: str
    kind: Kind
    parts: tuple[str, ...]  # the checkpoint's modules that vLLM fuses into it
    in_moe_model: bool


class Role(Enum):
    """What a stored tensor decodes to, for a projection of N rows, K columns and G groups."""

    FLOATS = auto()  # [N, K], still to be quantized
    CODES = auto()  # as in `Int4Weight`
    SCALES = auto()
    ZEROS = auto()
    INPUT_SCALE = auto()  # [1]
    CHECK = auto()  # nothing to keep: decoding it only validates


@dataclass(frozen=True)
class Stored:
    """A tensor that every projection of a layer has in the checkpoint.

    `decode(tensor, rows, columns)` sees it whole, before any sharding, and raises ValueError if it is wrong.
    """

    name: str
    role: Role
    decode: Callable[[Tensor, int, int], Tensor]


@dataclass(frozen=True)
class Int8Weight:
    """A weight of one byte an element, INT8 or FP8: weight[n, k] = values[n, k] * scales[n]."""

    values: Tensor  # [N, K]
    scales: Tensor  # float32 [N, 1]

    def dequantize(self) -> Tensor:
        return self.values.float() * self.scales


@dataclass(frozen=True)
class Scheme:
    """How one layer is stored, and what it is to run."""

    tensors: tuple[Stored, ...]
    weight_bits: int
    group_size: int | None  # None: one scale for each channel
    activation_dtype: torch.dtype
    static_input: bool = False
    quantize: Callable[[Tensor], Int4Weight | Int8Weight] | None = None  # for `Role.FLOATS`


class Reader(Protocol):
    """One checkpoint format. Readers are pickled to the workers."""

    def scheme(self, site: Site, options: Options) -> Scheme | None:
        """The layer's scheme, or None if it stays unquantized."""

    def rename(self, name: Renamer, pattern: Renamer) -> None:
        """Turn the checkpoint's module names, and its regular expressions for them, into the model's."""


def expect(tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype | None = None) -> Tensor:
    """The tensor, if it has this shape and type. No `dtype` means floats of 16 bits or more."""
    fits = tensor.dtype == dtype if dtype else tensor.is_floating_point() and tensor.itemsize > 1
    if not fits or tensor.shape != shape:
        raise ValueError(
            f"expected {dtype or 'floats'} {list(shape)}, found {tensor.dtype} {list(tensor.shape)}"
        )
    return tensor
