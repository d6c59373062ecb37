"""Follows tensors that have no data through a model's own loader, to see where each one goes."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from ..checkpoints.headers import Header

_aten = torch.ops.aten
_SAME_VALUES = (_aten.clone.default, _aten._to_copy.default)
_READS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class Origin(NamedTuple):
    names: tuple[str, ...]  # of the checkpoint's tensors that it was made from
    shape: tuple[int, ...] | None  # the tensor's own, while the memory holds it unchanged


class Tracer(TorchDispatchMode):
    """While it is active, an op that needs values raises NotImplementedError."""

    def __init__(self) -> None:
        super().__init__()
        self.origins: dict[torch.UntypedStorage, Origin] = {}
        self.copies: list[tuple[Origin, torch.UntypedStorage]] = []  # with the memory that each went to

    def tensor(self, name: str, header: Header) -> Tensor:
        tensor = torch.empty(header.shape, dtype=header.dtype, device="meta")
        self.origins[tensor.untyped_storage()] = Origin((name,), header.shape)
        return tensor

    def origin(self, tensor: Tensor) -> Origin | None:
        return self.origins.get(tensor.untyped_storage()) if tensor.is_meta else None

    def is_unchanged(self, tensor: Tensor) -> bool:
        """Whether it is one of the checkpoint's tensors, whole and in its order."""
        origin = self.origin(tensor)
        return origin is not None and origin.shape == tensor.shape and tensor.is_contiguous()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        inputs = list(_tensors([*args, *kwargs.values()]))
        if op.is_view or not any(tensor.is_meta for tensor in inputs):
            return op(*args, **kwargs)
        if op is _aten.copy_.default:
            target, source = args[:2]
            source.expand(target.shape)  # raises as the copy would
            if origin := self.origin(source):
                self.copies.append((origin, target.untyped_storage()))
            return target
        if op is not _aten.index.Tensor and _READS_VALUES.intersection(op.tags):
            raise NotImplementedError(f"{op} needs a tensor's values")
        if "device" in kwargs:
            kwargs = kwargs | {"device": torch.device("meta")}
        result = op(*_on_meta(args), **kwargs)
        if names := tuple({n: None for t in inputs if (origin := self.origin(t)) for n in origin.names}):
            same = op in _SAME_VALUES and self.is_unchanged(args[0])
            for output in _tensors([result]):
                self.origins[output.untyped_storage()] = Origin(names, tuple(output.shape) if same else None)
        return result


def _tensors(values: Sequence[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)


def _on_meta(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_on_meta(item) for item in value]
    return value.to("meta") if isinstance(value, Tensor) else value
