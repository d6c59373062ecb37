"""The `QuantizationConfig` behind `--quantization w4a8_moe`.

Every vLLM process imports this module, with the flag or without, so the rest is imported on first use.
"""

from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig, QuantizeMethodBase

from .compat.version import check_vllm_version
from .errors import NAME
from .planning import building

if TYPE_CHECKING:
    from .checkpoints.checkpoint import Checkpoint


class W4A8Config(QuantizationConfig):
    def __init__(self, quantization_config: dict[str, Any] | None = None) -> None:
        """vLLM passes nothing for a checkpoint that is not quantized."""
        from .checkpoints.checkpoint import Checkpoint

        check_vllm_version()
        super().__init__()
        self.declared = quantization_config
        self.learn(Checkpoint(quantization_config))

    def learn(self, checkpoint: "Checkpoint") -> None:
        """What vLLM's own code asks of a config: by its fields at first, and later by the tensors."""
        self.kv_cache = checkpoint.format.kv_cache if checkpoint.format else None
        vars(self).pop("weight_block_size", None)
        if blocked := checkpoint.block_scheme():  # some models lay out fused projections by it
            self.weight_block_size = list(blocked.weight.group)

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
        if builder := building.current.get():
            builder.rename(hf_to_vllm_mapper.map_name)

    def get_quant_method(self, layer: nn.Module, prefix: str) -> QuantizeMethodBase | None:
        from .layers.select import check_outside_a_build

        if builder := building.current.get():
            return builder.method_for(layer, prefix, self.declared)
        check_outside_a_build(layer, prefix)
        # Attention asks again after every load, and without its method would reset the KV cache's scales.
        return getattr(layer, "quant_method", None)

    def get_checkpoint_weight_mapper(self) -> Any:  # type: ignore[override]
        """The base class's drops every `g_idx`, which would lose an activation order."""
        from vllm.model_executor.models.utils import WeightsMapper

        return WeightsMapper()

    # vLLM asks the following on behalf of the layers that keep its own methods.

    def get_cache_scale_mapper(self) -> Any:  # type: ignore[override]
        from .layers.select import stock_config

        return (stock_config(self.kv_cache) if self.kv_cache else QuantizationConfig).get_cache_scale_mapper()

    @property
    def kv_cache_scheme(self) -> dict[str, Any] | None:
        return self.kv_cache.config.get("kv_cache_scheme") if self.kv_cache else None

    def has_blocked_weights(self) -> bool:
        return hasattr(self, "weight_block_size")
