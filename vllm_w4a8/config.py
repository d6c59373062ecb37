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
        from .refusals import check_vllm_version

        check_vllm_version()
        super().__init__()
        self.declared = quantization_config
        self._open({})

    def _open(self, headers: dict[str, Any], model_type: str = "") -> None:
        from .checkpoints.checkpoint import Checkpoint

        self.checkpoint = None if self.declared is None else Checkpoint(self.declared, headers, model_type)
        blocked = self.checkpoint and self.checkpoint.block_scheme()
        if blocked and "weight_block_size" in blocked.config:  # some models lay out fused projections by it
            self.weight_block_size = blocked.config["weight_block_size"]

    def maybe_update_config(
        self, model_name: str, hf_config: Any = None, revision: str | None = None
    ) -> None:
        """Read the tensors' headers. For a float checkpoint that only checks the files already here."""
        from .checkpoints.config_files import older_config
        from .checkpoints.headers import read_headers

        # vLLM has fetched the JSON files by now.
        self.declared = self.declared or older_config(model_name, revision, fetch=False)
        model_type = hf_config.get_text_config().model_type if hf_config else ""
        self._open(read_headers(model_name, revision, fetch=self.declared is not None), model_type)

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
        if self.checkpoint:
            self.checkpoint.rename(hf_to_vllm_mapper.map_name)

    def get_quant_method(self, layer: nn.Module, prefix: str) -> QuantizeMethodBase | None:
        from . import selection, startup

        startup.watch_for_model(layer, self)
        return selection.method_for(layer, prefix, self.checkpoint, self.packed_modules_mapping)

    def get_checkpoint_weight_mapper(self) -> Any:  # type: ignore[override]
        """The base class's drops every `g_idx`, which would lose an activation order."""
        from vllm.model_executor.models.utils import WeightsMapper

        return WeightsMapper()

    # vLLM asks the following on behalf of the layers that keep its own methods.

    def get_cache_scale_mapper(self) -> Any:  # type: ignore[override]
        from .selection import stock_config

        cache = self.checkpoint and self.checkpoint.format.kv_cache
        return (stock_config(cache) if cache else QuantizationConfig).get_cache_scale_mapper()

    @property
    def kv_cache_scheme(self) -> dict[str, Any] | None:
        cache = self.checkpoint and self.checkpoint.format.kv_cache
        return cache.config.get("kv_cache_scheme") if cache else None

    def has_blocked_weights(self) -> bool:
        return self.checkpoint is not None and self.checkpoint.block_scheme() is not None
