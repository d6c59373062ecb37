"""Puts a checkpoint's projections into this rank's staged matrix of a linear."""

from typing import Any

from torch import Tensor

from .shard import check_staged


def load_projection(layer: Any, param: Any, loaded_weight: Tensor, loaded_shard_id: Any = None) -> None:
    """The weight loader. We decode and cut the columns; vLLM cuts and stacks the rows."""
    method, spec = layer.quant_method, param.spec
    check_staged(param, method.info.name)
    every_part = list(method.info.sizes)
    if loaded_shard_id is None:
        parts = every_part
    else:
        parts = list(loaded_shard_id) if isinstance(loaded_shard_id, tuple) else [loaded_shard_id]
    rows = sum(method.info.sizes[part][0] for part in parts)
    tensor = method.stagings[""].receive(spec, loaded_weight, rows, parts)
    if spec.kept and not spec.has_rows:
        for part in parts:
            param.data[every_part.index(part)].copy_(tensor)
    elif spec.kept:
        method.place_rows(param, tensor, *(() if loaded_shard_id is None else (loaded_shard_id,)))
