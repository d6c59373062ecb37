"""vLLM has no hook between reading a LoRA adapter and using it. This makes one."""

import functools
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from torch import nn
from vllm.lora.lora_weights import LoRALayerWeights
from vllm.lora.request import LoRARequest
from vllm.lora.utils import get_adapter_absolute_path
from vllm.lora.worker_manager import WorkerLoRAManager

# It gets an adapter's name, its PEFT config and its weights by module, and may change those or raise.
Hook = Callable[[str, dict[str, Any], Mapping[str, LoRALayerWeights]], None]

_HOOK = "w4a8_adapter_hook"


def on_each_adapter(model: nn.Module, hook: Hook) -> None:
    """The hook sees an adapter before vLLM fuses or shards it. Other models are not affected."""
    _wrap_loading()
    vars(model)[_HOOK] = hook


@functools.cache
def _wrap_loading() -> None:
    stock = WorkerLoRAManager._load_adapter

    @functools.wraps(stock)
    def load_adapter(self: WorkerLoRAManager, lora_request: LoRARequest) -> Any:
        adapter = stock(self, lora_request)
        if hook := getattr(self._adapter_manager.model, _HOOK, None):
            hook(lora_request.lora_name, _config_of(lora_request), adapter.loras)
        return adapter

    WorkerLoRAManager._load_adapter = load_adapter  # type: ignore[method-assign]


def _config_of(request: LoRARequest) -> dict[str, Any]:
    """A trainer's request brings its config along."""
    if config := getattr(request, "_peft_config", None):
        return config
    return json.loads(Path(get_adapter_absolute_path(request.lora_path), "adapter_config.json").read_bytes())
