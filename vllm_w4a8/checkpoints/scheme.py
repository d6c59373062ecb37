"""What a reader tells the loader: which tensors a layer has on disk, and how they become canonical."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from ..kernels.weights import Int4Weight, ceil_div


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
    has_bias: bool = False


class Role(Enum):
    """What a stored tensor decodes to, for a projection of N rows, K columns and G groups."""

    FLOATS = auto()  # [N, K], still to be quantized
    CODES = auto()  # as in `Int4Weight`
    SCALES = auto()
    ZEROS = auto()
    GROUPS = auto()  # [K]: each column's group, where activation ordering has scattered them
    FACTORS = auto()  # [K]: the pre-quant scale, which multiplies the input before it is quantized
    INPUT_SCALE = auto()  # [1]
    BIAS = auto()  # [N]
    OTHER = auto()  # of any shape and type


class Matrix(NamedTuple):
    """The size of a projection before sharding."""

    rows: int
    columns: int
    group_size: int

    @property
    def groups(self) -> int:
        return ceil_div(self.columns, self.group_size)


def _as_it_is(tensor: Tensor, matrix: Matrix) -> Tensor:
    return tensor


@dataclass(frozen=True)
class Stored:
    """A tensor that the projections of a layer have in the checkpoint.

    `decode` sees it whole and with the rows first, and raises ValueError if its values are wrong.
    """

    name: str
    role: Role
    dtype: torch.dtype | None = None  # None: floats of 16 bits or more
    decode: Callable[[Tensor, Matrix], Tensor] = _as_it_is
    packing: tuple[int, int] = (1, 1)  # the rows and the columns that share an element
    transposed: bool = False
    kept: bool = True  # if not, it is only validated
    optional: bool = False

    @property
    def required(self) -> bool:
        return self.kept and not self.optional

    @property
    def has_rows(self) -> bool:
        return self.role in (Role.FLOATS, Role.CODES, Role.SCALES, Role.ZEROS, Role.BIAS)

    def shape(self, matrix: Matrix) -> tuple[int, ...]:
        if not self.has_rows:
            return (1,) if self.role is Role.INPUT_SCALE else (matrix.columns,)
        if self.role is Role.BIAS:
            return (matrix.rows,)
        across = matrix.groups if self.role in (Role.SCALES, Role.ZEROS) else matrix.columns
        shape = ceil_div(matrix.rows, self.packing[0]), ceil_div(across, self.packing[1])
        return shape[::-1] if self.transposed else shape

    def check(self, dtype: torch.dtype, shape: Sequence[int], matrix: Matrix) -> None:
        if self.role is Role.OTHER:
            return
        wanted = self.shape(matrix)
        fits = dtype == self.dtype if self.dtype else is_wide_float(dtype)
        if not fits or (tuple(shape) or (1,)) != wanted:
            raise ValueError(f"expected {self.dtype or 'floats'} {list(wanted)}, found {dtype} {list(shape)}")

    def read(self, tensor: Tensor, matrix: Matrix) -> Tensor:
        self.check(tensor.dtype, tensor.shape, matrix)
        if self.role in (Role.SCALES, Role.FACTORS, Role.BIAS):
            check_finite(tensor)
        if self.role is Role.INPUT_SCALE and not 0 < tensor.item() < torch.inf:
            raise ValueError(f"it must be positive and finite, not {tensor.item()}")
        return self.decode(tensor.T if self.transposed else tensor, matrix)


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
    activation_dtype: torch.dtype = torch.int8
    quantize: Callable[[Tensor], Int4Weight | Int8Weight] | None = None  # for `Role.FLOATS`
    down: "Scheme | None" = None  # of the experts' down projections, if theirs is another
    input_fault: str | None = None  # declared activations that we do not have; the user must choose others

    def kept(self, role: Role) -> Stored | None:
        return next((stored for stored in self.tensors if stored.role is role and stored.kept), None)

    @property
    def static_input(self) -> bool:
        return self.kept(Role.INPUT_SCALE) is not None

    def per_token(self) -> "Scheme":
        """The same weights, with their static input scales left unused."""
        tensors = tuple(replace(s, kept=False) if s.role is Role.INPUT_SCALE else s for s in self.tensors)
        return replace(self, tensors=tensors, down=self.down and self.down.per_token())

    def matrix(self, rows: int, columns: int) -> Matrix:
        return Matrix(rows, columns, self.group_size or columns)

    def describe(self, *notes: str) -> str:
        byte = "INT8" if self.activation_dtype == torch.int8 else "FP8"
        sizes = dict.fromkeys(scheme.group_size for scheme in (self, self.down or self))
        grouping = " and ".join(f"groups of {size}" if size else "per channel" for size in sizes)
        weights = f"{'INT4' if self.weight_bits == 4 else byte} ({', '.join((grouping, *notes))})"
        return f"{weights} x {byte} ({'static' if self.static_input else 'per token'})"


@dataclass(frozen=True)
class Foreign:
    """A scheme that vLLM has a method of its own for."""

    method: str  # vLLM's name for it
    config: dict[str, Any] = field(hash=False)  # a `quantization_config` that gives every layer this scheme
    label: str
    fault: str | None = None  # what it is, if vLLM's method cannot run it after all

    def describe(self) -> str:
        return f"{self.label} on vLLM's {self.method}"


class Format(Protocol):
    """One checkpoint format, made from its `quantization_config` and its tensors' headers.

    It knows modules by the checkpoint's names, and is pickled to the workers.
    """

    kv_cache: Foreign | None  # what reads the scales of a quantized KV cache

    def covers(self, module: str) -> bool:
        """Whether the config says that this module is quantized. Its tensors, if known, overrule that."""

    def scheme(self, module: str) -> Scheme | Foreign:
        """How the module is stored if it is quantized."""


def is_wide_float(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize > 1


def check_finite(tensor: Tensor) -> None:
    """Without a copy of the tensor, which may be large."""
    if not tensor.numel() or not (is_wide_float(tensor.dtype) or tensor.dtype == torch.float8_e4m3fn):
        return
    if tensor.dtype == torch.float8_e4m3fn:  # its two NaNs are the largest bytes, signed and unsigned
        finite = tensor.view(torch.int8).max() < 127 and tensor.view(torch.uint8).max() < 255
    else:
        finite = torch.stack(tensor.aminmax()).isfinite().all()
    if not finite:
        raise ValueError("it holds NaN or infinity")
