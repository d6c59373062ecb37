"""compressed-tensors: INT4 packed eight to a word or one to a byte. Its other schemes go to vLLM.

The config is read here and not by the library, which has dropped activation ordering by group.
"""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..kernels.weights import SYMMETRIC_ZERO, pack_nibbles
from . import common
from .common import field, refuse
from .headers import Headers
from .patterns import Patterns
from .scheme import Foreign, Matrix, Role, Scheme, Stored

_METHOD = "compressed-tensors"
_PACKED, _UNPACKED = "pack-quantized", ("int-quantized", "naive-quantized")
_REGEX = "re:"


class CompressedTensors:
    def __init__(self, config: dict[str, Any], headers: Headers) -> None:
        sparsity = field(config, "sparsity_config", {}).get("format", "dense")
        if config.get("transform_config") or sparsity != "dense":
            refuse("transform_config" if sparsity == "dense" else "sparsity_config")
        self.schemes: dict[str, Scheme | Foreign] = {}
        groups = field(config, "config_groups", {})
        for name in groups:
            group = field(groups, name, {})
            if field(group, "weights", {}):  # one without is for attention's own inputs
                self.schemes |= dict.fromkeys(common.names(group, "targets"), _scheme(name, group, config))
        if not self.schemes:
            refuse("no config_groups that quantize weights")
        self.ignored, self.targeted = _Matcher(common.names(config, "ignore")), _Matcher(self.schemes)
        self.sole = common.sole(self.schemes.values())
        cache = field(config, "kv_cache_scheme", {})
        self.kv_cache = _foreign(config, {}, "KV cache", kv_cache_scheme=cache) if cache else None

    def covers(self, module: str) -> bool:
        return self.ignored(module) is None and self.targeted(module) is not None

    def scheme(self, module: str) -> Scheme | Foreign:
        if (target := self.targeted(module)) is not None:
            return self.schemes[target]
        # transformers renames modules as it saves them, and the targets keep the names that they had.
        if self.sole is None:
            refuse(f"quantized tensors for {module}, which no config group targets", "Add it to its group.")
        return self.sole


class _Matcher:
    """Finds a module's target as compressed-tensors does: by name, then by pattern, then by class."""

    def __init__(self, targets: Collection[str]) -> None:
        self.names = set(targets)
        self.expressions = sorted(target for target in self.names if target.startswith(_REGEX))
        self.patterns = Patterns(target.removeprefix(_REGEX) for target in self.expressions)

    def __call__(self, module: str) -> str | None:
        if module in self.names:
            return module
        if (place := self.patterns(module)) is not None:
            return self.expressions[place]
        classes = ("Embedding", "Linear") if module.endswith("embed_tokens") else ("Linear",)
        return next((name for name in classes if name in self.names), None)


def _scheme(name: str, group: dict[str, Any], config: dict[str, Any]) -> Scheme | Foreign:
    weights, inputs = group["weights"], field(group, "input_activations", {})
    if _type(weights) != "INT4":
        label = f"{_type(weights)} x {_type(inputs) if inputs else '16 bits'}"
        label = f"block {label}" if _strategy(weights) == "block" else label
        return _foreign(config, {"all": group | {"targets": ["Linear"]}}, label)
    where, strategy = f"in config group {name!r}", _strategy(weights)
    form = field(group, "format", "") or field(config, "format", "")
    if weights.get("dynamic") or strategy not in ("group", "channel"):
        refuse(f"weight strategy {strategy!r} (dynamic={weights.get('dynamic')}) {where}")
    if group.get("output_activations"):
        refuse(f"output_activations {where}")
    if form != _PACKED and form not in _UNPACKED:
        refuse(f"format {form!r} {where}")

    symmetric = field(weights, "symmetric", True)
    if form == _PACKED:
        codes = Stored("weight_packed", Role.CODES, torch.int32, common.codes_along_columns, (1, 8))
        zeros = Stored("weight_zero_point", Role.ZEROS, torch.int32, common.nibbles_along_rows, (8, 1))
    else:
        codes = Stored("weight", Role.CODES, torch.int8, _unpacked_codes)
        zeros = Stored("weight_zero_point", Role.ZEROS, torch.int8, _unsigned)
    tensors = [
        codes,
        Stored("weight_scale", Role.SCALES),
        Stored(zeros.name, Role.OTHER, decode=_no_offsets, kept=False) if symmetric else zeros,
        Stored("weight_shape", Role.OTHER, decode=_shape, kept=False),
        common.group_index("weight_g_idx", weights.get("actorder") in (True, "group", "dynamic")),
    ]
    fault = _input_fault(inputs)
    if inputs and not inputs.get("dynamic"):
        unused = Stored("input_scale", Role.OTHER, kept=False)
        offsets = Stored("input_zero_point", Role.OTHER, decode=_no_offsets, kept=False)
        tensors += [unused, replace(unused, name=offsets.name)] if fault else [common.INPUT_SCALE, offsets]
    size = common.group_size(weights, default=0) if strategy == "group" else None
    dtype = common.FP8 if inputs and _type(inputs) == "FP8" else torch.int8
    return Scheme(tuple(tensors), 4, size, dtype, input_fault=fault and f"{fault} {where}")


def _foreign(config: dict[str, Any], groups: dict[str, Any], label: str, **fields: Any) -> Foreign:
    fields = dict(config_groups=groups, ignore=[], kv_cache_scheme=None, sparsity_config={}) | fields
    return Foreign(_METHOD, config | fields, label)


def _type(arguments: dict[str, Any]) -> str:
    kind = "INT" if field(arguments, "type", "int").lower() == "int" else "FP"
    return f"{kind}{field(arguments, 'num_bits', 8)}"


def _strategy(arguments: dict[str, Any]) -> str:
    size = field(arguments, "group_size", 0)
    return field(arguments, "strategy", "group" if size > 0 else "channel" if size else "tensor")


def _input_fault(inputs: dict[str, Any]) -> str | None:
    if not inputs:
        return None
    if _type(inputs) not in ("INT8", "FP8"):
        return f"{_type(inputs)} input activations"
    if not field(inputs, "symmetric", True):
        return "asymmetric input activations"
    strategy, dynamic = _strategy(inputs), bool(inputs.get("dynamic"))
    if (strategy, dynamic) not in (("token", True), ("tensor", False)):
        return f"input strategy {strategy!r} (dynamic={dynamic})"
    return None


def _unpacked_codes(values: Tensor, matrix: Matrix) -> Tensor:
    return pack_nibbles(_unsigned(values, matrix))


def _unsigned(values: Tensor, matrix: Matrix) -> Tensor:
    if values.min() < -8 or values.max() > 7:
        raise ValueError("it holds values outside -8..7")
    return (values + SYMMETRIC_ZERO).view(torch.uint8)


def _no_offsets(offsets: Tensor, matrix: Matrix) -> Tensor:
    packed = offsets.dtype == torch.int32 and offsets.ndim == 2
    common.symmetric_zeros(common.nibbles_along_rows(offsets, matrix) if packed else offsets.float() + 8)
    return offsets


def _shape(tensor: Tensor, matrix: Matrix) -> Tensor:
    if (sizes := tensor.flatten()[:3].tolist()) != [matrix.rows, matrix.columns]:
        raise ValueError(f"it says {sizes}, but the model's config gives {list(matrix[:2])}")
    return tensor
