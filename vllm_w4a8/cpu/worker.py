"""The worker of CPU mode: how many threads a rank uses, and how much KV cache."""

import os
from typing import Any

import torch
from vllm.utils.mem_constants import GiB_bytes
from vllm.v1.worker.cpu_worker import CPUWorker

from ..errors import NotInCpuMode

DEFAULT_KV_CACHE_BYTES = GiB_bytes


class TorchCpuWorker(CPUWorker):
    def init_device(self) -> None:
        ranks = self.parallel_config.world_size_across_dp
        if ranks > 1 and "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(max(1, torch.get_num_threads() // ranks))
        super().init_device()

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        if (method := self.model_config.quantization) not in (None, "w4a8_moe"):
            raise NotInCpuMode(
                f"vLLM's {method!r} kernels. For a 4-bit checkpoint, pass --quantization w4a8_moe"
            )
        super().load_model(*args, **kwargs)

    def determine_available_memory(self) -> int:
        if self.cache_config.kv_cache_memory_bytes is None:
            self.cache_config.kv_cache_memory_bytes = self._default_kv_cache_bytes()
        return super().determine_available_memory()

    def _default_kv_cache_bytes(self) -> int:
        """1 GiB: less if a full batch cannot fill that, more if an explicit `max_model_len` needs it."""
        layers = self.get_kv_cache_layer_configs().values()
        request = sum(layer.max_memory_usage_bytes(self.vllm_config) for layer in layers)
        null_block = sum(layer.spec.page_size_bytes for layer in layers)
        size = min(DEFAULT_KV_CACHE_BYTES, request * self.scheduler_config.max_num_seqs + null_block)
        fit_length_to_cache = self.model_config.original_max_model_len == -1
        return size if fit_length_to_cache else max(size, request + null_block)
