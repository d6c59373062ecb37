"""Collects one rank's shard of a matrix, in the canonical form, while a checkpoint streams past."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .checkpoints.scheme import Int8Weight, Role, Scheme, Stored
from .kernels.weights import SYMMETRIC_ZERO, Int4Weight, KernelWeight, WeightFormat, ceil_div
from .options import NAME

# What `--load-format dummy` must fill in where random values would be invalid.
_DUMMY_VALUES = {Role.ZEROS: SYMMETRIC_ZERO, Role.INPUT_SCALE: 0.05}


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
    input_scales: Tensor | None  # float32 [..., parts], if they are static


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
        self.stored_group = scheme.group_size or columns.total
        self.group_size = self.stored_group if scheme.quantize else self._shard_group_size()

    def _shard_group_size(self) -> int:
        """A shard that cuts a group repeats its scale over smaller groups, which start at the cut."""
        count, stored = self.columns.count, self.stored_group
        if count == self.columns.total:
            return stored
        if stored >= self.columns.total and count % 2 == 0:
            return count
        if (size := math.gcd(count, stored)) % 32 == 0:
            return size
        raise ValueError(
            f"{NAME}: {self.name}: tensor-parallel shards of {count} columns cut the checkpoint's groups of "
            f"{stored} elsewhere than at a multiple of 32. Use another tensor-parallel size, or for experts "
            "--enable-expert-parallel."
        )

    def create(
        self,
        layer: nn.Module,
        rows: Sequence[int],
        stacked: int,
        dtype: torch.dtype,
        loader: Callable[..., Any],
    ) -> None:
        """Register the parameters. `rows` is the shape without K, and `stacked` counts the parts in N."""
        count = self.columns.count
        groups = ceil_div(count, self.group_size)
        layouts = {
            Role.FLOATS: ((*rows, count), dtype),
            Role.CODES: ((*rows, ceil_div(count, 2)), torch.uint8),
            Role.SCALES: ((*rows, groups), torch.float32),
            Role.ZEROS: ((*rows, groups), torch.uint8),
            Role.INPUT_SCALE: ((*rows[:-1], stacked), torch.float32),
            Role.CHECK: ((0,), torch.uint8),
        }
        for stored in self.scheme.tensors:
            shape, kind = layouts[stored.role]
            # vLLM gives a meta tensor its memory only when all its parts have arrived.
            data = torch.empty(shape, dtype=kind, device="meta" if stored.role is Role.FLOATS else None)
            parameter = set_parameter(layer, self.prefix + stored.name, data)
            vars(parameter).update(weight_loader=loader, stored=stored, output_dim=len(rows) - 1)
            if stored.role in _DUMMY_VALUES:
                vars(parameter).update(dummy_weight_value=_DUMMY_VALUES[stored.role])

    def receive(self, stored: Stored, tensor: Tensor, rows: int, parts: Sequence[Any]) -> Tensor:
        """Decode the checkpoint's tensor for these parts, `rows` in all, and cut out this rank's columns."""
        try:
            decoded = stored.decode(tensor, rows, self.columns.total)
        except ValueError as error:
            raise ValueError(f"{NAME}: cannot load {self.parts[parts[0]]}.{stored.name}: {error}") from None
        self.arrived.update((stored.name, part) for part in parts)
        start, stop = self.columns.start, self.columns.start + self.columns.count
        if self.columns.count == self.columns.total or stored.role in (Role.INPUT_SCALE, Role.CHECK):
            return decoded
        if stored.role is Role.FLOATS:
            return decoded[:, start:stop]
        if stored.role is Role.CODES:
            return decoded[:, start // 2 : stop // 2]
        return decoded[:, [column // self.stored_group for column in range(start, stop, self.group_size)]]

    def take(self, layer: nn.Module) -> Loaded:
        """Check that the matrix is whole, and take it off the layer."""
        self._check_arrivals()
        tensors = {}
        for stored in self.scheme.tensors:
            staged = getattr(layer, self.prefix + stored.name)
            tensors[stored.role] = staged.data
            # The name must live on: vLLM still looks it up for the experts of other ranks.
            empty = set_parameter(layer, self.prefix + stored.name, staged.data.new_empty(0))
            vars(empty).update(weight_loader=staged.weight_loader, stored=stored)
        if self.scheme.quantize:
            weight = self.scheme.quantize(tensors[Role.FLOATS])
        else:
            codes, scales, zeros = tensors[Role.CODES], tensors[Role.SCALES], tensors.get(Role.ZEROS)
            weight = Int4Weight(codes, scales, zeros, self.group_size, self.columns.count)
        if not weight.scales.isfinite().all():
            raise ValueError(f"{NAME}: {self.name}: the weights or their scales hold NaN or infinity")
        input_scales = tensors[Role.INPUT_SCALE] if self.scheme.static_input else None
        if input_scales is not None and not (input_scales.isfinite() & (input_scales > 0)).all():
            raise ValueError(f"{NAME}: {self.name}: every input_scale must be positive and finite")
        return Loaded(weight, input_scales)

    def _check_arrivals(self) -> None:
        arrived, self.arrived = self.arrived, set()
        missing = [
            f"{name}.{stored.name}"
            for part, name in self.parts.items()
            for stored in self.scheme.tensors
            if stored.role is not Role.CHECK and (stored.name, part) not in arrived
        ]
        if missing and self.strict:
            more = f" and {len(missing) - 4} more" if len(missing) > 4 else ""
            raise ValueError(f"{NAME}: the checkpoint lacks {', '.join(missing[:4])}{more}")


def set_parameter(layer: nn.Module, name: str, data: Tensor) -> nn.Parameter:
    parameter = nn.Parameter(data, requires_grad=False)
    setattr(layer, name, parameter)
    return parameter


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
