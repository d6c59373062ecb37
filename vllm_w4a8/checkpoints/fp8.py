"""vLLM's `fp8` format. Every quantized layer goes to vLLM's own method; the plugin adds the hoist."""

from typing import Any

from . import common
from .headers import Headers
from .scheme import Foreign, Scheme


class Fp8:
    kv_cache: Foreign | None

    def __init__(self, config: dict[str, Any], headers: Headers) -> None:
        self.skipped = common.names(config, "ignored_layers") or common.names(
            config, "modules_to_not_convert"
        )
        fields = {"quant_method": "fp8", "ignored_layers": None, "modules_to_not_convert": None}
        label = "block FP8 x FP8" if config.get("weight_block_size") else "FP8 x FP8"
        self.kv_cache = self.default = Foreign("fp8", config | fields, label)

    def covers(self, module: str) -> bool:
        return not any(f".{name}." in f".{module}." for name in self.skipped)

    def scheme(self, module: str) -> Scheme | Foreign:
        return self.default
