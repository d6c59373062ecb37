"""vLLM's `fp8` format. Every quantized layer goes to vLLM's own method; the plugin adds the hoist."""

from typing import Any

from . import common
from .common import brief, field, refuse
from .headers import Headers
from .patterns import Patterns
from .scheme import Foreign, Scheme


class Fp8:
    kv_cache: Foreign | None

    def __init__(self, config: dict[str, Any], headers: Headers) -> None:
        skipped = common.names(config, "ignored_layers") or common.names(config, "modules_to_not_convert")
        self.skipped = Patterns.containing(f".{name}." for name in skipped)
        block = field(config, "weight_block_size", [])
        if block and (len(block) != 2 or not all(type(size) is int and 0 < size < 2**16 for size in block)):
            refuse(f"weight_block_size={brief(block)}", "It must be two sizes; correct the config.")
        fields = {"quant_method": "fp8", "ignored_layers": None, "modules_to_not_convert": None}
        label = "block FP8 x FP8" if block else "FP8 x FP8"
        self.kv_cache = self.default = Foreign("fp8", config | fields, label)

    def covers(self, module: str) -> bool:
        return not self.skipped.match(f".{module}.")

    def scheme(self, module: str) -> Scheme | Foreign:
        return self.default
