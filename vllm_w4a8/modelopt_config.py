"""Lets a ModelOpt W4A8_AWQ checkpoint whose only config is `hf_quant_config.json` reach the plugin.

vLLM raises on that algorithm's name before it asks any plugin. With the fields at the top, as newer exports
have them, it asks. Without the flag such a checkpoint is still refused, by vLLM's own ModelOpt method.
"""

import functools
from typing import Any

from vllm.transformers_utils.model_arch_config_convertor import ModelArchConfigConvertorBase


@functools.cache
def install() -> None:
    stock = ModelArchConfigConvertorBase.get_quantization_config

    @functools.wraps(stock)
    def get_quantization_config(self: Any) -> Any:
        config = getattr(self.hf_config, "quantization_config", None)
        nested = config.get("quantization") if isinstance(config, dict) else None
        if isinstance(config, dict) and isinstance(nested, dict) and nested.get("quant_algo") == "W4A8_AWQ":
            config.update(config.pop("quantization"), quant_method="modelopt")
        return stock(self)

    ModelArchConfigConvertorBase.get_quantization_config = get_quantization_config  # type: ignore[method-assign]
