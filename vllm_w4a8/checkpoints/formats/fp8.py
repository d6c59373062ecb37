"""vLLM's `fp8` format. Its FP8 goes to vLLM's own method. Any FP4 experts beside that are ours."""

from typing import Any

import torch

from ...kernels.quant_types import FP8, MXFP4, NVFP4, PER_ROW, PER_TENSOR, GroupShape, QuantType
from ..headers import Headers
from ..names import EXPERT
from ..scheme import Delegated, Scheme, StockConfig
from ..stacked_experts import by_module
from . import bookkeeping, fp4, quark_export
from .fields import block_shape, check_known, field, names, one_of
from .patterns import Patterns
from .scaled import SCALES, Scaled

_FP4_EXPERTS = ("store_dtype", "expert_dtype", "routed_experts_quant_method")
_FOR_VLLM = ("weight_block_size", "scale_fmt")
_FIELDS = {
    *(
        "activation_scheme",
        "fmt",
        "ignored_layers",
        "modules_to_not_convert",
        *_FOR_VLLM,
        *_FP4_EXPERTS,
        "moe_quant_algo",
        *quark_export.FIELDS,
    ),
    # The tensors show the rest: which modules are FP8, how many scales they have, and the cache's scales.
    *("modules_to_convert", "dequantize", "weight_per_tensor", "act_per_tensor", "kv_cache_scheme"),
    *("bits", "group_size", "sym", "data_type", "extra_config", "packing_format", *bookkeeping.AUTO_ROUND),
    *("act_bits", "act_data_type", "act_dynamic", "act_sym", "act_group_size"),
}


class Fp8:
    kv_cache: StockConfig | None
    method = "fp8"  # vLLM's

    def __init__(self, config: dict[str, Any], headers: Headers) -> None:
        check_known(config, _FIELDS)
        quark_export.pack_method(config)
        one_of(config, "fmt", "e4m3", "float8_e4m3fn", "e4m3fn")
        static = one_of(config, "activation_scheme", "dynamic", "static") == "static"
        skipped = names(config, "ignored_layers") or names(config, "modules_to_not_convert")
        self.skipped = Patterns.containing(f".{name}." for name in skipped)
        block = block_shape(config, "weight_block_size") if field(config, "weight_block_size", []) else None
        fields = {key: config[key] for key in _FOR_VLLM if key in config}
        fields |= {"quant_method": "fp8", "activation_scheme": "static" if static else "dynamic"}
        weight = QuantType(FP8, block or PER_TENSOR)
        inputs = PER_TENSOR if static else PER_ROW
        activation = QuantType(FP8, GroupShape(1, block.k) if block else inputs)
        self.kv_cache = self.default = Delegated(
            self.method, fields, weight, activation, unpack=Scaled(weight)
        )
        self.stored = by_module(headers)
        declared = {one_of(config, key, "fp8", "fp4", "mxfp4") for key in _FP4_EXPERTS}
        self.declares_fp4 = declared != {"fp8"}
        one_of(config, "moe_quant_algo", "", "nvfp4")
        stock = Delegated(self.method, fields | {"store_dtype": "mxfp4"}, MXFP4)
        self.mxfp4 = {leaf: fp4.mxfp4(stock, scales=leaf) for leaf in SCALES}
        self.nvfp4 = fp4.nvfp4(Delegated(self.method, fields, NVFP4, NVFP4))

    def covers(self, module: str) -> bool:
        return not self.skipped.match(f".{module}.")

    def scheme(self, module: str) -> Scheme | Delegated:
        """The tensors show which experts are FP4: DeepSeek-V4 says so outside this config, or not at all."""
        tensors = self.stored.get(module, {})
        packed = (
            tensors["weight"].dtype in (torch.int8, torch.uint8) if "weight" in tensors else self.declares_fp4
        )
        if not (packed and EXPERT.fullmatch(module)):
            return self.default
        if "weight_scale_2" in tensors:
            return self.nvfp4
        return self.mxfp4[next((leaf for leaf in SCALES if leaf in tensors), SCALES[0])]


class DeepseekV4(Fp8):
    """The same config, as vLLM renames it for this model. That method reads the linears' scales as E8M0."""

    method = "deepseek_v4_fp8"
