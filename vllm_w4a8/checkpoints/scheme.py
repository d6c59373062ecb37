"""What a reader tells the loader: which tensors a layer has on disk, and how they become canonical."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from ..kernels.quant_types import FP4, INT8, Element, QuantType
from ..kernels.utils import ceil_div

_PER_TOKEN_INT8 = QuantType(INT8)
_NARROW_FLOATS = torch.float8_e4m3fn, torch.float8_e8m0fnu

DTypes = torch.dtype | tuple[torch.dtype, ...] | None  # those allowed; None for floats of 16 bits or more


class Role(Enum):
    """What a stored tensor decodes to, for a projection of N rows, K columns and G groups."""

    FLOATS = auto()  # [N, K], still to be quantized
    CODES = auto()  # as in `Int4Weight` or `Fp4Weight`
    SCALES = auto()
    GLOBAL_SCALE = auto()  # [N], from the one number that NVFP4 has for a matrix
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
class TensorSpec:
    """A tensor that the projections of a layer have in the checkpoint.

    `decode` sees it whole and with the rows first, and raises ValueError if its values are wrong.
    """

    name: str
    role: Role
    dtype: DTypes = None
    decode: Callable[[Tensor, Matrix], Tensor] = _as_it_is
    packing: tuple[int, int] = (1, 1)  # the rows and the columns that share an element
    transposed: bool = False
    in_groups: bool = False  # the columns are two dimensions: [groups, within a group]
    kept: bool = True  # if not, it is only validated
    optional: bool = False

    @property
    def required(self) -> bool:
        return self.kept and not self.optional

    @property
    def has_rows(self) -> bool:
        return self.role in (Role.FLOATS, Role.CODES, Role.SCALES, Role.GLOBAL_SCALE, Role.ZEROS, Role.BIAS)

    @property
    def is_scalar(self) -> bool:
        """As it is stored."""
        return self.role in (Role.INPUT_SCALE, Role.GLOBAL_SCALE)

    def shape(self, matrix: Matrix) -> tuple[int, ...]:
        if self.is_scalar or not self.has_rows:
            return (1,) if self.is_scalar else (matrix.columns,)
        if self.in_groups:
            return matrix.rows, matrix.groups, matrix.group_size // self.packing[1]
        if self.role is Role.BIAS:
            return (matrix.rows,)
        across = matrix.groups if self.role in (Role.SCALES, Role.ZEROS) else matrix.columns
        shape = ceil_div(matrix.rows, self.packing[0]), ceil_div(across, self.packing[1])
        return shape[::-1] if self.transposed else shape

    def check(self, dtype: torch.dtype, shape: Sequence[int], matrix: Matrix) -> None:
        if self.role is Role.OTHER:
            return
        wanted = self.shape(matrix)
        # Writers differ in the axes of size one that they give a scale.
        loose = self.role is Role.GLOBAL_SCALE or (self.role is Role.SCALES and self.dtype is not None)
        if loose and [n for n in shape if n != 1] == [n for n in wanted if n != 1]:
            shape = wanted
        _check_header(dtype, shape, self.dtype, wanted)

    def read(self, tensor: Tensor, matrix: Matrix) -> Tensor:
        self.check(tensor.dtype, tensor.shape, matrix)
        if self.role in (Role.SCALES, Role.FACTORS, Role.BIAS):
            check_finite(tensor)
        if self.role is Role.INPUT_SCALE and not 0 < tensor.item() < torch.inf:
            raise ValueError(f"it must be positive and finite, not {tensor.item()}")
        if self.role is not Role.OTHER:
            tensor = tensor.reshape(self.shape(matrix))
        return self.decode(
            tensor.T if self.transposed else tensor.flatten(1) if self.in_groups else tensor, matrix
        )


@dataclass(frozen=True)
class Scheme:
    """How one layer is stored, and what it is to run on our kernels."""

    tensors: tuple[TensorSpec, ...]
    weight: QuantType
    activation: QuantType = _PER_TOKEN_INT8  # static exactly if an input scale is kept
    down: "Scheme | None" = None  # of the experts' down projections, if theirs is another
    input_fault: str | None = None  # declared activations that we do not have; the user must choose others
    declares_inputs: bool = field(default=False, compare=False)  # even per-token INT8 is the checkpoint's own
    source: QuantType | None = None  # of weights that are stored quantized, and are rounded again
    stock: "Delegated | None" = None  # for a card on which vLLM's own kernels are the better ones

    def kept(self, role: Role) -> TensorSpec | None:
        return next((spec for spec in self.tensors if spec.role is role and spec.kept), None)

    @property
    def rounds(self) -> bool:
        """Whether the weights come as floats, and are rounded as they load."""
        return self.kept(Role.FLOATS) is not None

    @property
    def leaves_inputs_open(self) -> bool:
        """Whether its activations are only our default, as a W4A16 or a float checkpoint's are."""
        return all(
            s.activation == _PER_TOKEN_INT8 and not s.declares_inputs for s in (self, self.down or self)
        )

    def per_token(self, element: Element) -> "Scheme":
        """The same weights with dynamic activations of this type. Static input scales are left unused."""
        tensors = tuple(replace(s, kept=False) if s.role is Role.INPUT_SCALE else s for s in self.tensors)
        down = self.down and self.down.per_token(element)
        return replace(self, tensors=tensors, activation=QuantType(element), down=down)

    def matrix(self, rows: int, columns: int) -> Matrix:
        """With the groups that are stored."""
        return Matrix(rows, columns, (self.source or self.weight).group.k or columns)

    def describe(self, *notes: str) -> str:
        both = self, self.down or self
        sizes = dict.fromkeys(scheme.weight.group.k for scheme in both)
        grouping = " and ".join(f"groups of {size}" if size else "per channel" for size in sizes)
        details = [] if self.weight.element == FP4 else [grouping]
        details += [f"from {self.source.element}", *notes] if self.source else notes
        weight = self.weight.name + (f" ({', '.join(details)})" if details else "")
        scales = ", then ".join(dict.fromkeys("static" if s.activation.static else "per token" for s in both))
        return f"{weight} x {self.activation.element} ({scales})"


@dataclass(frozen=True)
class StockConfig:
    """One of vLLM's own quantization methods."""

    method: str  # vLLM's name for it
    config: dict[str, Any] = field(hash=False)  # a `quantization_config` that treats every layer alike


class Unpacked(NamedTuple):
    """weight[n, k] = (values[n, k] - zeros[b, groups[k]]) * scales[b, groups[k]]; b = n // block_rows"""

    values: Tensor
    scales: Tensor
    zeros: Tensor | None
    groups: Tensor
    block_rows: int = 1


@dataclass(frozen=True)
class Delegated(StockConfig):
    """A scheme that is left to vLLM's own method."""

    weight: QuantType
    activation: QuantType | None = None  # None: 16 bits
    fault: str | None = None  # what it is, if vLLM's method cannot run it after all
    # From a module's tensors and the shape that their headers give, for where floats are needed.
    unpack: Callable[[Mapping[str, Tensor], tuple[int, int]], Unpacked] | None = None
    for_this_card: bool = False  # our kernels could run it, but the card has FP4 tensor cores

    @property
    def blocked(self) -> bool:
        return (self.weight.group.rows or 1) > 1

    def packed_bytes(self, weights: int) -> int:
        """Less the scales for whole rows, which are few."""
        rows, k = self.weight.group
        scales = weights // ((rows or 1) * k) * self.weight.scale_dtype.itemsize if k else 0
        return weights * self.weight.element.bits // 8 + scales

    def describe(self) -> str:
        weight, activation = self.weight.name, self.activation.name if self.activation else "16 bits"
        why = ' (this card has FP4 tensor cores; set "activations" for ours)' if self.for_this_card else ""
        return f"{'block ' if self.blocked else ''}{weight} x {activation} on vLLM's {self.method}{why}"


class Format(Protocol):
    """One checkpoint format, made from its `quantization_config` and its tensors' headers.

    It knows modules by the checkpoint's names.
    """

    kv_cache: StockConfig | None  # what reads the scales of a quantized KV cache

    def covers(self, module: str) -> bool:
        """Whether the config says that this module is quantized. Its tensors, if known, overrule that."""

    def scheme(self, module: str) -> Scheme | Delegated:
        """How the module is stored if it is quantized."""


def is_wide_float(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize > 1


def check_tensor(
    name: str, tensors: Mapping[str, Tensor], dtype: torch.dtype | None, shape: tuple[int, ...]
) -> None:
    """A `dtype` of None stands for floats of 16 bits or more."""
    _check_header(tensors[name].dtype, tensors[name].shape, dtype, shape, f" for {name}")


def _check_header(
    dtype: torch.dtype, shape: Sequence[int], kind: DTypes, wanted: tuple[int, ...], of: str = ""
) -> None:
    kinds = (kind,) if isinstance(kind, torch.dtype) else kind or ()
    fits = dtype in kinds if kinds else is_wide_float(dtype)
    if not fits or (tuple(shape) or (1,)) != wanted:
        named = " or ".join(map(str, kinds)) or "floats"
        raise ValueError(f"expected {named} {list(wanted)}{of}, found {dtype} {list(shape)}")


def check_finite(tensor: Tensor) -> None:
    """Without a copy of the tensor, which may be large."""
    if not tensor.numel() or not (is_wide_float(tensor.dtype) or tensor.dtype in _NARROW_FLOATS):
        return
    if tensor.dtype == torch.float8_e4m3fn:  # its two NaNs are the largest bytes, signed and unsigned
        finite = tensor.view(torch.int8).max() < 127 and tensor.view(torch.uint8).max() < 255
    elif tensor.dtype == torch.float8_e8m0fnu:
        finite = tensor.view(torch.uint8).max() < 255
    else:
        finite = torch.stack(tensor.aminmax()).isfinite().all()
    if not finite:
        raise ValueError("it holds NaN or infinity")
