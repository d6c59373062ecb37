"""Collects one rank's shard of a matrix, in the canonical form, while a checkpoint streams past."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .checkpoints.common import damaged
from .checkpoints.scheme import Int8Weight, Role, Scheme, Stored
from .columns import arrange, even_group_size, parts_agree
from .kernels.variants import InputMap
from .kernels.weights import (
    SYMMETRIC_ZERO,
    Int4Weight,
    KernelWeight,
    WeightFormat,
    ceil_div,
    pack_nibbles,
    unpack_nibbles,
)
from .options import NAME

# What `--load-format dummy` must fill in where random values would be invalid, or too uneven to fold.
_DUMMY_VALUES = {Role.ZEROS: SYMMETRIC_ZERO, Role.SCALES: 0.002, Role.INPUT_SCALE: 0.05}


@dataclass(frozen=True)
class Columns:
    """The input channels that one rank holds: `count` of them from `start`, out of `total`."""

    start: int
    count: int
    total: int


@dataclass(frozen=True)
class Loaded:
    """A shard with all that the checkpoint says about it."""

    weight: Int4Weight | Int8Weight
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
        self.stored_group = stored = scheme.group_size or columns.total
        start, stop = columns.start, columns.start + columns.count
        # With a `group_size`, a shard that cuts a group repeats its scale over smaller groups that start at
        # the cut. Without one, it keeps every group that it may touch, and its columns are arranged later.
        self.group_size = even_group_size(start, columns.count, columns.total, stored)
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
        self.part_rows = part_rows
        count, rows, parts = self.columns.count, (*experts, sum(part_rows)), (*experts, len(part_rows))
        layouts = {
            Role.FLOATS: ((*rows, count), dtype),
            Role.CODES: ((*rows, ceil_div(count, 2)), torch.uint8),
            Role.SCALES: ((*rows, len(self.groups)), torch.float32),
            Role.ZEROS: ((*rows, len(self.groups)), torch.uint8),
            Role.GROUPS: ((*parts, count), torch.int32),
            Role.FACTORS: ((*parts, count), torch.float32),
            Role.INPUT_SCALE: ((*(scaled_experts or experts), len(part_rows), 1), torch.float32),
            Role.BIAS: (rows, dtype),
        }
        for stored in self.scheme.tensors:
            shape, kind = layouts[stored.role] if stored.kept else ((0,), torch.uint8)
            # vLLM gives a meta tensor its memory only when all its parts have arrived.
            data = torch.empty(shape, dtype=kind, device="meta" if stored.role is Role.FLOATS else None)
            if stored.role is Role.INPUT_SCALE:  # only the rank that holds an expert insists on its scale
                data.zero_()
            parameter = set_parameter(layer, self.prefix + stored.name, data)
            vars(parameter).update(weight_loader=loader, stored=stored, output_dim=len(experts))
            if stored.role in _DUMMY_VALUES:
                vars(parameter).update(dummy_weight_value=_DUMMY_VALUES[stored.role])

    def read(self, stored: Stored, tensor: Tensor, rows: int, module: str) -> Tensor:
        """Check and decode one of a module's tensors."""
        try:
            return stored.read(tensor, self.scheme.matrix(rows, self.columns.total))
        except ValueError as error:
            damaged(f"cannot load {module}.{stored.name}: {error}")

    def receive(self, stored: Stored, tensor: Tensor, rows: int, parts: Sequence[Any]) -> Tensor:
        """Decode the checkpoint's tensor for these parts, `rows` in all, and cut out this rank's columns."""
        decoded = self.read(stored, tensor, rows, self.parts[parts[0]])
        self.arrived.update((stored.name, part) for part in parts)
        start, stop = self.columns.start, self.columns.start + self.columns.count
        if (
            stop - start == self.columns.total
            or not stored.kept
            or stored.role in (Role.INPUT_SCALE, Role.BIAS)
        ):
            return decoded
        if stored.role in (Role.SCALES, Role.ZEROS):
            return decoded[:, self.groups]
        if stored.role is not Role.CODES:
            return decoded[..., start:stop]
        if start % 2:
            return pack_nibbles(unpack_nibbles(decoded)[:, start:stop])
        return decoded[:, start // 2 : ceil_div(stop, 2)]

    def take(self, layer: nn.Module) -> Loaded:
        """Check that the matrix is whole, and take it off the layer."""
        present = self._check_arrivals()
        tensors = {}
        for stored in self.scheme.tensors:
            staged = getattr(layer, self.prefix + stored.name)
            dummy = stored.role in (Role.GROUPS, Role.FACTORS) and stored.name not in present
            if stored.kept and not dummy:
                tensors[stored.role] = staged.data
            # The name must live on: vLLM still looks it up for the experts of other ranks.
            empty = set_parameter(layer, self.prefix + stored.name, staged.data.new_empty(0))
            vars(empty).update(weight_loader=staged.weight_loader, stored=stored)
        if self.scheme.quantize:
            weight, inputs = self.scheme.quantize(tensors[Role.FLOATS]), InputMap()
            self._check_rounded(weight.scales)
        else:
            weight, inputs = self._int4_weight(tensors)
        input_scales = tensors[Role.INPUT_SCALE][..., 0] if self.scheme.static_input else None
        return Loaded(weight, inputs, input_scales, tensors.get(Role.BIAS))

    def _int4_weight(self, tensors: Mapping[Role, Tensor]) -> tuple[Int4Weight, InputMap]:
        codes, scales, zeros = tensors[Role.CODES], tensors[Role.SCALES], tensors.get(Role.ZEROS)
        groups, factors, count = tensors.get(Role.GROUPS), tensors.get(Role.FACTORS), self.columns.count
        if self.group_size and parts_agree(factors):
            factors = None if factors is None else factors[..., 0, :].reshape(-1, count)
            return Int4Weight(codes, scales, zeros, self.group_size, count), InputMap(None, factors)
        if groups is None:
            columns = torch.arange(count, device=codes.device)
            stored = (columns + self.columns.start) // self.stored_group - self.groups[0]
            groups = columns // self.group_size if self.group_size else stored
            groups = groups.expand(*codes.shape[:-2], len(self.part_rows), count)
        if codes.ndim == 2:
            codes, scales, groups = codes[None], scales[None], groups[None]
            zeros, factors = (None if tensor is None else tensor[None] for tensor in (zeros, factors))
        return arrange(codes, scales, zeros, groups, factors, self.part_rows)

    def _check_rounded(self, scales: Tensor) -> None:
        """NaN and infinity in a weight reach its scale."""
        bad = ~scales.isfinite().all(-1)
        if bad.any():
            pieces = bad.view(-1, bad.shape[-1]).split(list(self.part_rows), 1)
            first = int(torch.stack([piece.any(1) for piece in pieces], 1).flatten().nonzero()[0])
            module = list(self.parts.values())[first]
            damaged(f"cannot load {module}.weight: it holds NaN or infinity")

    def _check_arrivals(self) -> set[str]:
        """Returns the names that came. An optional tensor must come for every part, or for none."""
        arrived, self.arrived = self.arrived, set()
        present = {name for name, _ in arrived}
        missing = [
            f"{name}.{stored.name}"
            for part, name in self.parts.items()
            for stored in self.scheme.tensors
            if (stored.required or (stored.kept and stored.name in present))
            and (stored.name, part) not in arrived
        ]
        strict, self.strict = self.strict, True  # only the first load can be of dummy weights
        if missing and strict:
            more = f" and {len(missing) - 4} more" if len(missing) > 4 else ""
            damaged(f"the checkpoint lacks {', '.join(missing[:4])}{more}")
        return present


def check_staged(param: Any, name: str) -> None:
    """Once its matrix is whole, a staging parameter is only a name."""
    if param.stored.kept and not param.numel():
        raise ValueError(
            f"{NAME}: {name} got a {param.stored.name} after it was packed. "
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


def store_kernel_weight(layer: nn.Module, prefix: str, weight: KernelWeight) -> None:
    """As parameters, the tensors take part in vLLM's sleep, offloading and reloading."""
    set_parameter(layer, prefix + "values", weight.values)
    set_parameter(layer, prefix + "group_scales", weight.group_scales)
    set_parameter(layer, prefix + "channel_scales", weight.channel_scales)


def kernel_weight(layer: nn.Module, prefix: str, form: WeightFormat) -> KernelWeight:
    """Looked up for each call, because vLLM may swap a layer's parameters."""
    return KernelWeight(
        getattr(layer, prefix + "values"),
        getattr(layer, prefix + "group_scales"),
        getattr(layer, prefix + "channel_scales"),
        form,
    )
