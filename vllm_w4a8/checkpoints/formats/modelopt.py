"""ModelOpt's NVFP4, and its W4A8_AWQ: y = (x * pre_quant_scale) @ (codes * weight_scale).T.

Its FP8 goes to vLLM.
"""

from typing import Any

import torch
from torch import Tensor

from ...errors import brief, refuse
from ...kernels.quant_types import FP8, NVFP4, PER_TENSOR, QuantType
from ...kernels.weights import pack_nibbles
from ..headers import Headers
from ..names import EXPERT
from ..scheme import Delegated, Matrix, Role, Scheme, StockConfig, TensorSpec
from ..stacked_experts import by_module
from . import fp4, packing
from .compressed_tensors import ARGUMENTS, check_group
from .fields import check_known, entries, field, int4_type, names, sole
from .patterns import Patterns
from .scaled import Scaled

_STATIC_FP8 = QuantType(FP8, PER_TENSOR)
# By `quant_algo`: vLLM's method, and the types of the weights and the activations.
_DELEGATED = {
    "FP8": ("modelopt", _STATIC_FP8, _STATIC_FP8),
    "NVFP4": ("modelopt_fp4", NVFP4, NVFP4),
    "W4A16_NVFP4": ("modelopt_fp4", NVFP4, None),
}
_OF_A_LAYER = {"quant_algo", "group_size", "has_zero_point", "pre_quant_scale"}
_FIELDS = {
    *("quantization", "quantized_layers", "config_groups", "exclude_modules", "ignore", *_OF_A_LAYER),
    *("kv_cache_scheme", "kv_cache_quant_algo"),
    *("producer", "quant_library", "modelopt_quant_config"),
    *("kv_cache_quantized_layers", "kv_cache_schema_version"),  # vLLM gives all layers one type of cache
}


def flattened(config: dict[str, Any]) -> dict[str, Any]:
    """`hf_quant_config.json` nests the fields that `config.json` has at the top."""
    return config | field(config, "quantization", {})


class ModelOpt:
    kv_cache: StockConfig | None

    def __init__(self, config: dict[str, Any], headers: Headers) -> None:
        fields = flattened(config)
        check_known(fields, _FIELDS)
        self.skipped = Patterns.globs(names(fields, "exclude_modules") or names(fields, "ignore"))
        cache = _cache_algorithm(fields)
        self.kv_cache = _delegated("FP8", kv_cache_quant_algo=cache) if cache else None
        # An export is mixed as soon as one layer lacks a pre-quant scale. A layer's experts have one entry.
        layers, groups = entries(fields, "quantized_layers"), entries(fields, "config_groups")
        self.layers = {name: _scheme(layer) for name, layer in layers.items()}
        if groups and not any(group.get("input_activations") for group in groups.values()):
            fields |= (
                {"quant_algo": "W4A16_NVFP4"} if _algorithm(fields) == "NVFP4" else {}
            )  # as vLLM reads it
        self.default = None if layers else _scheme(field(groups.get("group_0", {}), "weights", {}) | fields)
        for name, layer in layers.items():
            check_known(layer, _OF_A_LAYER, f"quantized_layers for {brief(name)}")
        for name, group in groups.items():
            check_group(name, group, _OF_A_LAYER)
        self.sole = self.default or sole(self.layers.values())
        self.turned = {module for module, tensors in by_module(headers).items() if _has_k_first(tensors)}

    def covers(self, module: str) -> bool:
        return self._find(module) is not None and not self.skipped.match(module)

    def scheme(self, module: str) -> Scheme | Delegated:
        if scheme := self._find(module) or self.sole:
            if module in self.turned and isinstance(scheme, Scheme) and scheme.weight == NVFP4:
                return fp4.transposed(scheme)
            return scheme
        refuse(f"quantized tensors for {module}, which quantized_layers does not list", "Add it there.")

    def _find(self, module: str) -> Scheme | Delegated | None:
        expert = EXPERT.fullmatch(module)
        return self.layers.get(module) or self.layers.get(expert["layer"] if expert else module, self.default)


def _has_k_first(tensors: Headers) -> bool:
    """Whether these are NVFP4 experts [E, K / 2, N], as Llama 4's are."""
    codes, scales = (tensors[leaf].shape if leaf in tensors else () for leaf in ("weight", "weight_scale"))
    return len(codes) == len(scales) == 3 and codes[2] == scales[2]


def _cache_algorithm(fields: dict[str, Any]) -> str:
    """`kv_cache_scheme` describes FP8 as compressed-tensors would, and gives any other type by its name."""
    if not isinstance(scheme := fields.get("kv_cache_scheme") or "", dict):
        return field({"kv_cache_scheme": scheme}, "kv_cache_scheme", "") or field(
            fields, "kv_cache_quant_algo", ""
        )
    check_known(scheme, ARGUMENTS, "kv_cache_scheme")
    if scheme.get("type") != "float" or scheme.get("num_bits") not in (4, 8):
        refuse(f"kv_cache_scheme={brief(scheme)}")
    return "FP8" if scheme["num_bits"] == 8 else "NVFP4"


def _algorithm(fields: dict[str, Any]) -> str:
    return field(fields, "quant_algo", "").upper()


def _scheme(fields: dict[str, Any]) -> Scheme | Delegated:
    algorithm = _algorithm(fields)
    if algorithm in _DELEGATED:
        stock = _delegated(algorithm, group_size=(size := field(fields, "group_size", 16)))
        if stock.weight == NVFP4 and size != 16:
            refuse(f"NVFP4 with group_size {brief(size)}")
        return fp4.nvfp4(stock) if stock.weight == NVFP4 else stock
    if algorithm != "W4A8_AWQ":
        refuse(f"ModelOpt's quant_algo {algorithm!r}")
    if fields.get("has_zero_point"):
        refuse("ModelOpt's has_zero_point")
    stored = (
        TensorSpec("weight", Role.CODES, torch.uint8, _codes, (2, 1)),
        TensorSpec("weight_scale", Role.SCALES),
        TensorSpec("weight_scale_2", Role.OTHER, kept=False),  # for kernels that hold the scales in FP8
        # Absent once it is folded into a neighbour, although the config still declares it.
        TensorSpec("pre_quant_scale", Role.FACTORS, optional=True),
        packing.INPUT_SCALE,
    )
    return Scheme(stored, int4_type(fields), _STATIC_FP8)


def _delegated(algorithm: str, **fields: Any) -> Delegated:
    fields = {"quant_algo": algorithm, "kv_cache_quant_algo": None, "exclude_modules": []} | fields
    method, weight, activation = _DELEGATED[algorithm]
    return Delegated(method, {"quantization": fields}, weight, activation, unpack=Scaled.of(weight))


def _codes(pairs: Tensor, matrix: Matrix) -> Tensor:
    signed = torch.stack((pairs & 15, pairs >> 4), 1).flatten(0, 1)[: matrix.rows]
    return pack_nibbles(signed ^ 8)
