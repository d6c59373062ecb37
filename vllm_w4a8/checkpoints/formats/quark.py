"""Quark's own format. MXFP4 weights are ours, and FP8 ones go to vLLM."""

from typing import Any

from ...errors import brief, refuse
from ...kernels.quant_types import FP8, MXFP4, PER_ROW, PER_TENSOR, GroupShape, QuantType
from ..headers import Headers
from ..scheme import Delegated, Scheme, StockConfig
from . import fp4, quark_export
from .fields import block_shape, check_known, entries, field, names, one_of
from .patterns import Patterns
from .scaled import Scaled

_METHOD = "quark"
_FIELDS = {
    *("global_quant_config", "layer_quant_config", "layer_type_quant_config", "exclude", "algo_config"),
    *("kv_cache_quant_config", "kv_cache_post_rope", "quant_mode", "version", *quark_export.FIELDS),
}
_OF_A_LAYER = {"weight", "input_tensors", "output_tensors", "target_device"}  # outputs are for the KV cache
_OF_A_TENSOR = {
    *("dtype", "qscheme", "group_size", "block_size", "ch_axis", "scale_format", "symmetric", "is_dynamic"),
    *("round_method", "scale_type", "zero_point_type", "scale_calculation_mode", "observer_cls"),
    *("enable_buffer_reuse", "max_input_numel"),
}
_IN_THE_WEIGHTS = ("awq", "smooth", "autosmoothquant", "gptq", "gptaq", "qronos")


class Quark:
    def __init__(self, config: dict[str, Any], headers: Headers) -> None:
        check_known(config, _FIELDS)
        quark_export.pack_method(config)
        for step in field(config, "algo_config", []):
            one_of(field({"algo_config": step}, "algo_config", {}), "name", *_IN_THE_WEIGHTS)
        by_type, by_name = entries(config, "layer_type_quant_config"), entries(config, "layer_quant_config")
        check_known(by_type, {"Linear"}, "layer_type_quant_config")
        self.default = _scheme(by_type.get("Linear") or field(config, "global_quant_config", {}))
        self.schemes = {name: _scheme(layer) for name, layer in by_name.items()}
        self.listed, self.patterns = list(self.schemes.values()), Patterns.globs(by_name)
        self.skipped = Patterns.globs(names(config, "exclude"))
        cached = names(field(config, "export", {}), "kv_cache_group")
        self.kv_cache = StockConfig(_METHOD, config | {"exclude": []}) if cached else None

    def covers(self, module: str) -> bool:
        return not self.skipped.match(module) and self._find(module) is not None

    def scheme(self, module: str) -> Scheme | Delegated:
        return self._find(module) or refuse(f"quantized tensors for {module}, whose config has no weight")

    def _find(self, module: str) -> Scheme | Delegated | None:
        place = self.patterns(module)
        return self.schemes.get(module, self.default if place is None else self.listed[place])


def _scheme(layer: dict[str, Any]) -> Scheme | Delegated | None:
    check_known(layer, _OF_A_LAYER, "a layer's config")
    if not (weight := field(layer, "weight", {})):
        return None
    check_known(weight, _OF_A_TENSOR, "a weight's config")
    export = {"kv_cache_group": [], "pack_method": "reorder"}
    stock = dict(
        quant_method=_METHOD, layer_quant_config={}, layer_type_quant_config={}, exclude=[], export=export
    )
    stock["global_quant_config"] = layer | {"output_tensors": None}
    inputs = field(layer, "input_tensors", {})
    if one_of(weight, "dtype", "fp4", "fp8_e4m3") == "fp8_e4m3":
        kind = _fp8_type(weight)
        return Delegated(_METHOD, stock, kind, _fp8_type(inputs) if inputs else None, unpack=Scaled(kind))
    layout = [weight.get(key) for key in ("qscheme", "group_size", "scale_format")]
    if layout != ["per_group", 32, "e8m0"] or weight.get("ch_axis") not in (None, -1, 1):
        refuse(f"FP4 weights with qscheme, group_size and scale_format {brief(layout)}, which is not MXFP4")
    activation = MXFP4 if inputs.get("dtype") == "fp4" else QuantType(FP8) if inputs else None
    return fp4.mxfp4(Delegated(_METHOD, stock, MXFP4, activation))


def _fp8_type(tensor: dict[str, Any]) -> QuantType:
    one_of(tensor, "dtype", "fp8_e4m3")
    grouping = one_of(tensor, "qscheme", "per_tensor", "per_channel", "per_group", "per_block")
    if grouping == "per_block":
        return QuantType(FP8, block_shape(tensor, "block_size"))
    if grouping == "per_group":
        return QuantType(FP8, GroupShape(1, max(field(tensor, "group_size", 0), 0) or None))
    return QuantType(FP8, PER_TENSOR if grouping == "per_tensor" else PER_ROW)
