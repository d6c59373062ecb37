"""compressed-tensors: INT4 packed eight to a word or one to a byte, MXFP4 and NVFP4. The rest go to vLLM.

The config is read here and not by the library, which has dropped activation ordering by group.
"""

import re
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ...errors import brief, refuse
from ...kernels.quant_types import FP4, FP8, INT4, INT8, MXFP4, NVFP4, PER_ROW, PER_TENSOR, Element, QuantType
from ...kernels.weights import SYMMETRIC_ZERO, pack_nibbles
from ..headers import Headers
from ..scheme import Delegated, Matrix, Role, Scheme, StockConfig, TensorSpec
from . import bookkeeping, fp4, packing
from .fields import block_shape, check_known, entries, field, int4_type, names, one_of, sole
from .patterns import Patterns
from .scaled import Scaled

_METHOD = "compressed-tensors"
_PACKED, _UNPACKED = "pack-quantized", ("int-quantized", "naive-quantized")
_ORDERED = (True, "group", "dynamic")  # any other `actorder` leaves the columns in place
_REGEX = "re:"
_LOW_EXPONENTS = re.compile(
    r"0\.12\.|0\.13\.0|0\.13\.1\.?a(2025|2026010)"
)  # the releases before 10 January 2026
_FIELDS = {
    *("config_groups", "format", "ignore", "kv_cache_scheme", "sparsity_config", "moe_sparsity_config"),
    *("version", "quantization_status", "global_compression_ratio", *bookkeeping.AUTO_ROUND),
    *("run_compressed", "dequantize", "use_optimized_inference"),  # transformers' own
    *("total_num_heads", "total_num_kv_heads"),  # vLLM adds these
}
_DENSE = {
    "format",
    "targets",
    "ignore",
    "global_sparsity",
    "sparsity_structure",
    "registry_requires_subclass",
}
_QUANTIZED = ("weights", "input_activations", "output_activations")
ARGUMENTS = {
    *("num_bits", "type", "symmetric", "strategy", "group_size", "block_structure", "dynamic", "actorder"),
    *("observer", "observer_kwargs", "scale_dtype", "zp_dtype"),  # the tensors have their own types
}


class CompressedTensors:
    def __init__(self, config: dict[str, Any], headers: Headers) -> None:
        check_known(config, _FIELDS)
        if field(config, "sparsity_config", {}).get("format", "dense") != "dense":
            refuse("sparsity_config")
        check_known(field(config, "sparsity_config", {}), _DENSE, "sparsity_config")
        if config.get("moe_sparsity_config"):
            refuse("moe_sparsity_config")
        check_known(field(config, "kv_cache_scheme", {}), ARGUMENTS, "kv_cache_scheme")
        self.schemes: dict[str, Scheme | Delegated] = {}
        for name, group in entries(config, "config_groups").items():
            check_group(name, group)
            if field(group, "weights", {}):  # one without is for attention's own inputs
                self.schemes |= dict.fromkeys(names(group, "targets"), _scheme(name, group, config))
        if not self.schemes:
            refuse("no config_groups that quantize weights")
        self.ignored, self.targeted = _Matcher(names(config, "ignore")), _Matcher(self.schemes)
        self.sole = sole(self.schemes.values())
        cache = field(config, "kv_cache_scheme", {})
        self.kv_cache = StockConfig(_METHOD, _stock(config, {}, kv_cache_scheme=cache)) if cache else None

    def covers(self, module: str) -> bool:
        return self.ignored(module) is None and self.targeted(module) is not None

    def scheme(self, module: str) -> Scheme | Delegated:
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


def check_group(name: str, group: dict[str, Any], more: Collection[str] = ()) -> None:
    where = f"config group {brief(name)}"
    check_known(group, {"targets", "format", *_QUANTIZED, *more}, where)
    for key in _QUANTIZED:
        check_known(field(group, key, {}), ARGUMENTS, f"the {key} of {where}")


def _scheme(name: str, group: dict[str, Any], config: dict[str, Any]) -> Scheme | Delegated:
    weights, inputs = group["weights"], field(group, "input_activations", {})
    symmetric, act_order = field(weights, "symmetric", True), weights.get("actorder") in _ORDERED
    if _element(weights) != INT4:
        stock = _stock(config, {"all": group | {"targets": ["Linear"]}})
        weight, inputs_type = _quant_type(weights), _quant_type(inputs) if inputs else None
        if weight.element == FP4:
            return _fp4(name, group, config, Delegated(_METHOD, stock, weight, inputs_type))
        ordered = f"{weight.element} weights in an activation order" if act_order else None
        return Delegated(
            _METHOD, stock, weight, inputs_type, ordered, Scaled.of(weight, symmetric, act_order)
        )
    where, strategy = f"in config group {name!r}", _strategy(weights)
    form = field(group, "format", "") or field(config, "format", "")
    if weights.get("dynamic") or strategy not in ("group", "channel"):
        refuse(f"weight strategy {strategy!r} (dynamic={weights.get('dynamic')}) {where}")
    if group.get("output_activations"):
        refuse(f"output_activations {where}")
    if form != _PACKED and form not in _UNPACKED:
        refuse(f"format {form!r} {where}")

    if form == _PACKED:
        codes = TensorSpec("weight_packed", Role.CODES, torch.int32, packing.codes_along_columns, (1, 8))
        zeros = TensorSpec("weight_zero_point", Role.ZEROS, torch.int32, packing.nibbles_along_rows, (8, 1))
    else:
        codes = TensorSpec("weight", Role.CODES, torch.int8, _unpacked_codes)
        zeros = TensorSpec("weight_zero_point", Role.ZEROS, torch.int8, _unsigned)
    tensors = [
        codes,
        TensorSpec("weight_scale", Role.SCALES),
        TensorSpec(zeros.name, Role.OTHER, decode=_no_offsets, kept=False) if symmetric else zeros,
        packing.SHAPE,
        packing.group_index("weight_g_idx", act_order),
    ]
    fault = _input_fault(inputs)
    if inputs and not inputs.get("dynamic"):
        unused = TensorSpec("input_scale", Role.OTHER, kept=False)
        offsets = TensorSpec("input_zero_point", Role.OTHER, decode=_no_offsets, kept=False)
        tensors += [unused, replace(unused, name=offsets.name)] if fault else [packing.INPUT_SCALE, offsets]
    weight = int4_type(weights, default=0) if strategy == "group" else QuantType(INT4)
    element = FP8 if inputs and _element(inputs) == FP8 else INT8
    activation = QuantType(element, PER_TENSOR if packing.INPUT_SCALE in tensors else PER_ROW)
    return Scheme(
        tuple(tensors),
        weight,
        activation,
        input_fault=fault and f"{fault} {where}",
        declares_inputs=bool(inputs),
    )


def _fp4(name: str, group: dict[str, Any], config: dict[str, Any], stock: Delegated) -> Scheme:
    weights, kind, where = group["weights"], stock.weight, f"in config group {brief(name)}"
    if kind not in (MXFP4, NVFP4):
        refuse(f"FP4 weights in groups of {kind.group.k} {where}, which are neither MXFP4 nor NVFP4")
    if weights.get("actorder") in _ORDERED or not field(weights, "symmetric", True):
        refuse(f"FP4 weights with an activation order or zero points {where}")
    if group.get("output_activations"):
        refuse(f"output_activations {where}")
    if kind == NVFP4:
        return fp4.nvfp4(stock, "weight_packed")
    if _LOW_EXPONENTS.match(version := field(config, "version", "")):
        refuse(
            f"MXFP4 from compressed-tensors {brief(version)}, which stored every exponent 2 too low",
            "Quantize it again with a later release.",
        )
    return fp4.mxfp4(stock, "weight_packed")


def _stock(config: dict[str, Any], groups: dict[str, Any], **fields: Any) -> dict[str, Any]:
    fields = dict(config_groups=groups, ignore=[], kv_cache_scheme=None, sparsity_config={}) | fields
    return {"quant_method": _METHOD} | config | fields


def _element(arguments: dict[str, Any]) -> Element:
    if not 0 < (bits := field(arguments, "num_bits", 8)) <= 32:
        refuse(f"num_bits={brief(bits)}", "Correct the config.")
    return Element(bits, floating=one_of(arguments, "type", "int", "float") == "float")


def _quant_type(arguments: dict[str, Any]) -> QuantType:
    strategy, size = _strategy(arguments), field(arguments, "group_size", 0)
    if strategy == "block":
        return QuantType(_element(arguments), block_shape(arguments, "block_structure"))
    if strategy == "tensor":
        return QuantType(_element(arguments), PER_TENSOR)
    if _element(arguments) == FP4 and size in (32, 16):
        return MXFP4 if size == 32 else NVFP4
    return QuantType.grouped(_element(arguments), size if size > 0 else None)


def _strategy(arguments: dict[str, Any]) -> str:
    size = field(arguments, "group_size", 0)
    return field(arguments, "strategy", "group" if size > 0 else "channel" if size else "tensor")


def _input_fault(inputs: dict[str, Any]) -> str | None:
    if not inputs:
        return None
    if _element(inputs) not in (INT8, FP8):
        return f"{_element(inputs)} input activations"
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
    packing.symmetric_zeros(packing.nibbles_along_rows(offsets, matrix) if packed else offsets.float() + 8)
    return offsets
