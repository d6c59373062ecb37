"""Collects one rank's shard of a matrix, in the canonical form, while a checkpoint streams past."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..checkpoints.scheme import Role, Scheme, TensorSpec
from ..errors import NAME, cannot_load, damaged, listed, warn_once
from ..kernels.quant_types import FP4, INT4, MXFP4, NVFP4, QuantType
from ..kernels.utils import ceil_div
from ..kernels.weights import (
    SYMMETRIC_ZERO,
    ByteWeight,
    Fp4Weight,
    InputMap,
    Int4Weight,
    NibbleWeight,
    pack_nibbles,
    unpack_nibbles,
)
from ..kernels.weights.rtn import make_foldable, quantize_8bit, quantize_int4
from .act_order import arrange, arranged_shape, even_group_size, fp4_padding, padded_fp4, parts_agree

# What `--load-format dummy` must fill in where random values would be invalid, or too uneven to fold.
_DUMMY_VALUES = {
    Role.ZEROS: SYMMETRIC_ZERO,
    Role.SCALES: 0.002,
    Role.GLOBAL_SCALE: 0.002,
    Role.INPUT_SCALE: 0.05,
}
_DUMMY_SCALE_BYTES = {MXFP4: 118, NVFP4: 0x38}


@dataclass(frozen=True)
class Columns:
    """The input channels that one rank holds: `count` of them from `start`, out of `total`."""

    start: int
    count: int
    total: int


@dataclass(frozen=True)
class Loaded:
    """A shard with all that the checkpoint says about it."""

    weight: NibbleWeight | ByteWeight
    inputs: InputMap  # what must be done to the input before it is quantized
    input_scales: Tensor | None  # float32 [..., parts], if they are static
    bias: Tensor | None


class Staging:
    """The parameters that stand in for a matrix [..., N, K] until it is whole.

    They bear the checkpoint's names, which is how vLLM finds them, but hold decoded values. `parts` names
    the projections that are stacked in the rows, with a leading index for experts.
    """

    def __init__(
        self, name: str, prefix: str, scheme: Scheme, columns: Columns, parts: Mapping[Any, str], strict: bool
    ) -> None:
        self.name, self.prefix, self.scheme, self.columns = name, prefix, scheme, columns
        self.parts, self.strict = parts, strict
        self.arrived: set[tuple[str, Any]] = set()
        self.stored_group = stored = scheme.matrix(0, columns.total).group_size
        start, stop = columns.start, columns.start + columns.count
        # With a `group_size`, a shard that cuts a group repeats its scale over smaller groups that start at
        # the cut. Without one, it keeps every group that it may touch, and its columns are arranged later.
        self.group_size = even_group_size(start, columns.count, columns.total, stored)
        self.is_fp4 = scheme.weight.element == FP4
        if self.is_fp4 or scheme.source:
            self.group_size = None
        if scheme.kept(Role.GROUPS):
            self.group_size, start, stop = None, 0, columns.total
        if self.group_size:
            self.groups = [column // stored for column in range(start, stop, self.group_size)]
        else:
            self.groups = list(range(start // stored, ceil_div(stop, stored)))

    def create(
        self,
        layer: nn.Module,
        experts: Sequence[int],
        part_rows: Sequence[int],
        dtype: torch.dtype,
        loader: Callable[..., Any],
        scaled_experts: Sequence[int] = (),
    ) -> None:
        """Register the parameters. `experts` is their count or empty, and the parts' rows add up to N.

        `scaled_experts` is the count of experts whose input scales are kept, if not only this rank's.
        """
        self.part_rows, self.dtype = part_rows, dtype
        source = self.scheme.source
        count, rows, parts = self.columns.count, (*experts, sum(part_rows)), (*experts, len(part_rows))
        layouts = {
            Role.FLOATS: ((*rows, count), source.element.dtype if source else dtype),
            Role.CODES: ((*rows, ceil_div(count, 2)), torch.uint8),
            Role.SCALES: ((*rows, len(self.groups)), torch.uint8 if self.is_fp4 else torch.float32),
            Role.GLOBAL_SCALE: (rows, torch.float32),
            Role.ZEROS: ((*rows, len(self.groups)), torch.uint8),
            Role.GROUPS: ((*parts, count), torch.int32),
            Role.FACTORS: ((*parts, count), torch.float32),
            Role.INPUT_SCALE: ((*(scaled_experts or experts), len(part_rows), 1), torch.float32),
            Role.BIAS: (rows, dtype),
        }
        for spec in self.scheme.tensors:
            shape, kind = layouts[spec.role] if spec.kept else ((0,), torch.uint8)
            # vLLM gives a meta tensor its memory only when all its parts have arrived.
            late = spec.role is Role.FLOATS or (source and spec.role is Role.SCALES)
            data = torch.empty(shape, dtype=kind, device="meta" if late else None)
            if spec.role is Role.INPUT_SCALE:  # only the rank that holds an expert insists on its scale
                data.zero_()
            parameter = set_parameter(layer, self.prefix + spec.name, data)
            vars(parameter).update(weight_loader=loader, spec=spec, output_dim=len(experts))
            if spec.role is Role.SCALES and self.is_fp4:
                vars(parameter).update(dummy_weight_value=_DUMMY_SCALE_BYTES[self.scheme.weight])
            elif spec.role in _DUMMY_VALUES:
                vars(parameter).update(dummy_weight_value=_DUMMY_VALUES[spec.role])

    def read(self, spec: TensorSpec, tensor: Tensor, rows: int, module: str) -> Tensor:
        """Check and decode one of a module's tensors."""
        try:
            return spec.read(tensor, self.scheme.matrix(rows, self.columns.total))
        except ValueError as error:
            cannot_load(f"{module}.{spec.name}", error)

    def receive(self, spec: TensorSpec, tensor: Tensor, rows: int, parts: Sequence[Any]) -> Tensor:
        """Decode the checkpoint's tensor for these parts, `rows` in all, and cut out this rank's columns."""
        decoded = self.read(spec, tensor, rows, self.parts[parts[0]])
        self.arrived.update((spec.name, part) for part in parts)
        start, stop = self.columns.start, self.columns.start + self.columns.count
        if stop - start == self.columns.total or not spec.kept or spec.is_scalar or spec.role is Role.BIAS:
            return decoded
        if spec.role in (Role.SCALES, Role.ZEROS):
            return decoded[:, self.groups]
        if spec.role is not Role.CODES:
            return decoded[..., start:stop]
        if start % 2:
            return pack_nibbles(unpack_nibbles(decoded)[:, start:stop])
        return decoded[:, start // 2 : ceil_div(stop, 2)]

    def widen(self, layer: nn.Module) -> None:
        """Replace staged FP8 values by the floats that they stand for. Any other tensor stays as it is."""
        values, scales = self.scheme.kept(Role.FLOATS), self.scheme.kept(Role.SCALES)
        if values is None or scales is None:
            return
        staged, factors = getattr(layer, self.prefix + values.name), getattr(layer, self.prefix + scales.name)
        if staged.dtype != self.dtype and staged.numel():
            floats, groups = (
                torch.empty_like(staged, dtype=self.dtype),
                self._plain_groups().to(staged.device),
            )
            for out, matrix, own in zip(floats, staged, factors, strict=True):
                out.copy_(matrix.float() * own[:, groups])
            vars(set_parameter(layer, self.prefix + values.name, floats)).update(vars(staged))

    def take(self, layer: nn.Module, exact: bool = False) -> Loaded:
        """Check that the matrix is whole, and take it off the layer. Rounded scales fold, unless `exact`."""
        present = self._check_arrivals()
        self.widen(layer)
        tensors = {}
        for spec in self.scheme.tensors:
            staged = getattr(layer, self.prefix + spec.name)
            dummy = spec.role in (Role.GROUPS, Role.FACTORS) and spec.name not in present
            if spec.kept and not dummy:
                tensors[spec.role] = staged.data
            # The name must live on: vLLM still looks it up for the experts of other ranks.
            empty = set_parameter(layer, self.prefix + spec.name, staged.data.new_empty(0))
            vars(empty).update(weight_loader=staged.weight_loader, spec=spec)
        weight: NibbleWeight | ByteWeight
        if self.scheme.rounds:
            weight, inputs = self._rounded(tensors[Role.FLOATS], exact), InputMap()
        elif self.is_fp4:
            weight, inputs = self._fp4_weight(tensors)
        else:
            weight, inputs = self._int4_weight(tensors)
        input_scales = tensors[Role.INPUT_SCALE][..., 0] if self.scheme.activation.static else None
        return Loaded(weight, inputs, input_scales, tensors.get(Role.BIAS))

    def _fp4_weight(self, tensors: Mapping[Role, Tensor]) -> tuple[Fp4Weight, InputMap]:
        codes, scales = tensors[Role.CODES], tensors[Role.SCALES]
        row_scales = tensors.get(Role.GLOBAL_SCALE, scales.new_ones(scales.shape[:-1], dtype=torch.float32))
        return padded_fp4(
            codes, scales, row_scales, self.scheme.weight, self.columns.count, self._fp4_padding()
        )

    def _fp4_padding(self) -> tuple[int, int]:
        return fp4_padding(self.columns.start, self.columns.count, self.columns.total, self.stored_group)

    def _int4_weight(self, tensors: Mapping[Role, Tensor]) -> tuple[Int4Weight, InputMap]:
        codes, scales, zeros = tensors[Role.CODES], tensors[Role.SCALES], tensors.get(Role.ZEROS)
        groups, factors, count = tensors.get(Role.GROUPS), tensors.get(Role.FACTORS), self.columns.count
        if self.group_size and parts_agree(factors):
            factors = None if factors is None else factors[..., 0, :].reshape(-1, count)
            return Int4Weight(codes, scales, zeros, self.group_size, count), InputMap(None, factors)
        if groups is None:
            groups = (
                self._plain_groups().to(codes.device).expand(*codes.shape[:-2], len(self.part_rows), count)
            )
        if codes.ndim == 2:
            codes, scales, groups = codes[None], scales[None], groups[None]
            zeros, factors = (None if tensor is None else tensor[None] for tensor in (zeros, factors))
        return arrange(codes, scales, zeros, groups, factors, self.part_rows)

    def _plain_groups(self) -> Tensor:
        columns = torch.arange(self.columns.count, device="cpu")
        if self.group_size:
            return columns // self.group_size
        return (columns + self.columns.start) // self.stored_group - self.groups[0]

    def foresee(self) -> tuple[int, QuantType, bool]:
        """K and the type of what `take` will give, and whether its columns move. An order is drawn."""
        count, weight = self.columns.count, self.scheme.weight
        if self.is_fp4:
            return count + sum(self._fp4_padding()), weight, any(self._fp4_padding())
        if self.scheme.rounds or self.group_size:
            return count, weight if self.scheme.rounds else QuantType.grouped(INT4, self.group_size), False
        groups = self._plain_groups()
        if self.scheme.kept(Role.GROUPS):
            order = torch.randperm(self.columns.total, generator=torch.Generator().manual_seed(0))
            groups = order[: self.columns.count] // self.stored_group
        k, size, moved = arranged_shape(groups, len(self.groups))
        return k, QuantType.grouped(INT4, size), moved

    def _rounded(self, floats: Tensor, exact: bool) -> Int4Weight | ByteWeight:
        element, size = self.scheme.weight.element, self.scheme.weight.group.k or self.columns.total
        weight = quantize_int4(floats, size) if element == INT4 else quantize_8bit(floats, element)
        bad = ~weight.scales.isfinite().all(-1)  # NaN and infinity in a weight reach its scale
        if bad.any():
            pieces = bad.view(-1, bad.shape[-1]).split(list(self.part_rows), 1)
            first = int(torch.stack([piece.any(1) for piece in pieces], 1).flatten().nonzero()[0])
            module = list(self.parts.values())[first]
            damaged(f"cannot load {module}.weight: it holds NaN or infinity")
        if exact or isinstance(weight, ByteWeight):
            return weight
        if rows := make_foldable(weight, floats, self.scheme.activation.element):
            warn_once(
                f"{NAME}: {rows} rows of {self.name} are too uneven for their best group scales to fold, and "
                'are rounded more coarsely. "exact_scales": true keeps those scales, on a slower loop'
            )
        return weight

    def _check_arrivals(self) -> set[str]:
        """Returns the names that came. An optional tensor must come for every part, or for none."""
        arrived, self.arrived = self.arrived, set()
        present = {name for name, _ in arrived}
        missing = [
            f"{name}.{spec.name}"
            for part, name in self.parts.items()
            for spec in self.scheme.tensors
            if (spec.required or (spec.kept and spec.name in present)) and (spec.name, part) not in arrived
        ]
        strict, self.strict = self.strict, True  # only the first load can be of dummy weights
        if missing and strict:
            damaged(f"the checkpoint lacks {listed(missing)}")
        return present


def check_staged(param: Any, name: str) -> None:
    """Once its matrix is whole, a staging parameter is only a name."""
    if param.spec.kept and not param.numel():
        raise ValueError(
            f"{NAME}: {name} got a {param.spec.name} after it was packed. "
            "Send new weights through vLLM's reload_weights or its weight update, and each tensor once."
        )


def set_parameter(layer: nn.Module, name: str, data: Tensor) -> nn.Parameter:
    parameter = nn.Parameter(data, requires_grad=False)
    setattr(layer, name, parameter)
    return parameter


def set_optional(layer: nn.Module, name: str, data: Tensor | None) -> None:
    """A parameter that few layers have. The others get None under its name."""
    layer.register_parameter(
        name, None if data is None else nn.Parameter(data.contiguous(), requires_grad=False)
    )
