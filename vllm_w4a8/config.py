"""The `QuantizationConfig` behind `--quantization w4a8_moe`.

Every vLLM process imports this module, with the flag or without, so the rest is imported on first use.
"""

from typing import Any

import torch
from torch import nn
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig, QuantizeMethodBase

from .options import NAME


class W4A8Config(QuantizationConfig):
    def __init__(self, quantization_config: dict[str, Any] | None = None) -> None:
        """vLLM passes nothing for a checkpoint that is not quantized."""
        from .checkpoints import reader_for

        super().__init__()
        self.reader = reader_for(quantization_config)

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "W4A8Config":
        return cls(config)

    @classmethod
    def override_quantization_method(
        cls, hf_quant_cfg: dict[str, Any], user_quant: str | None, hf_config: Any = None
    ) -> Any:
        """Claim a checkpoint only when asked to. One that no reader knows is then refused by name."""
        return NAME if user_quant == NAME else None

    def get_name(self) -> Any:  # vLLM's type lists only its own methods
        return NAME

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        from vllm.platforms import current_platform

        return [torch.bfloat16, torch.float16, *([torch.float32] if current_platform.is_cpu() else [])]

    @classmethod
    def get_min_capability(cls) -> int:
        return 80

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    def apply_vllm_mapper(self, hf_to_vllm_mapper: Any) -> None:
        from .vllm_internals import rename_pattern

        self.reader.rename(
            lambda name: hf_to_vllm_mapper.map_name(name) or name,
            lambda pattern: rename_pattern(pattern, hf_to_vllm_mapper) or pattern,
        )

    def get_quant_method(self, layer: nn.Module, prefix: str) -> QuantizeMethodBase | None:
        from . import selection, startup

        startup.watch_for_models()
        return selection.method_for(layer, prefix, self.reader, self.packed_modules_mapping)
