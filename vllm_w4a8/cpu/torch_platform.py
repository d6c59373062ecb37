"""The vLLM platform of CPU mode: its defaults, and what it refuses."""

import os
from typing import TYPE_CHECKING, Any

from vllm import envs
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import CpuArchEnum

from ..errors import NotInCpuMode
from . import FP8_CACHES, will_run

if TYPE_CHECKING:
    from vllm.config import VllmConfig


class TorchCpuPlatform(CpuPlatform):
    """vLLM's CPU platform without its compiled kernels, which the CUDA wheel lacks."""

    # vLLM compiles a few helper functions even in eager mode. Inductor would need a C++ compiler for them.
    simple_compile_backend = "eager"

    @classmethod
    def get_compile_backend(cls) -> str:
        return "inductor"

    @classmethod
    def get_cpu_architecture(cls) -> CpuArchEnum:
        # For an architecture that it does not know, vLLM takes its portable paths.
        return CpuArchEnum.OTHER

    @classmethod
    def import_kernels(cls) -> None:
        """There are none to import."""

    @classmethod
    def get_attn_backend_cls(
        cls, selected_backend: Any, attn_selector_config: Any, *args: Any, **kwargs: Any
    ) -> str:
        if attn_selector_config.use_mla:  # only ever built: see `_check_config`
            return "vllm_w4a8.cpu.latent." + (
                "SparseBackend" if attn_selector_config.use_sparse else "Backend"
            )
        return "vllm_w4a8.cpu.attention.TorchAttentionBackend"

    @classmethod
    def get_device_communicator_cls(cls) -> str:
        return "vllm_w4a8.cpu.communicator.GlooCommunicator"

    @classmethod
    def get_punica_wrapper(cls) -> str:
        return "vllm_w4a8.cpu.lora.TorchPunicaWrapper"

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: "VllmConfig") -> None:
        from vllm.config import CompilationMode

        if not isinstance(vllm_config.compilation_config.mode, int):  # unset: None, or vLLM's marker
            vllm_config.compilation_config.mode = CompilationMode.NONE
        # The warm-up is for Triton kernels.
        vllm_config.kernel_config.enable_jit_warmup = False
        # Block FP8 would switch these on, and vLLM has them only for GPUs.
        passes = vllm_config.compilation_config.pass_config
        passes.fuse_norm_quant = passes.fuse_act_quant = False

    @classmethod
    def check_and_update_config(cls, vllm_config: "VllmConfig") -> None:
        if not cls.uses_standalone_cpu_model_runner():
            raise RuntimeError(
                "W4A8_CPU=1 came too late: this process has already found a GPU. "
                "Set it before Python starts, or start with CUDA_VISIBLE_DEVICES=-1."
            )
        if will_run.get():
            _check_config(vllm_config)
        if (model := vllm_config.model_config) is not None and model.original_max_model_len is None:
            model.original_max_model_len = -1  # vLLM shortens the context to fit the KV cache
        _set_process_defaults(vllm_config)

        compilation = vllm_config.compilation_config
        mode, backend = compilation.mode, compilation.backend
        super().check_and_update_config(vllm_config)
        if vllm_config.lora_config is None:
            # The base class swaps piecewise compilation for a single trace. Compile as a GPU does.
            compilation.mode, compilation.backend = mode, backend
            compilation.compile_sizes = compilation.compile_sizes or []


def _check_config(config: "VllmConfig") -> None:
    if config.cache_config.cache_dtype not in ("auto", *FP8_CACHES):
        raise NotInCpuMode(f"--kv-cache-dtype {config.cache_config.cache_dtype}")
    if envs.VLLM_BATCH_INVARIANT:
        raise NotInCpuMode("VLLM_BATCH_INVARIANT")
    if (model := config.model_config) is None:
        return
    if model.use_mla:
        raise NotInCpuMode("multi-head latent attention. Set VLLM_MLA_DISABLE=1 to run it as plain attention")
    if model.is_attention_free or model.is_hybrid:
        raise NotInCpuMode("Mamba or linear-attention layers")
    if model.is_encoder_decoder:
        raise NotInCpuMode("encoder-decoder models")
    if model.uses_mrope:
        raise NotInCpuMode("multimodal rotary embeddings (M-RoPE)")


def _set_process_defaults(vllm_config: "VllmConfig") -> None:
    parallel = vllm_config.parallel_config
    if parallel.worker_cls == "auto":
        parallel.worker_cls = "vllm_w4a8.cpu.worker.TorchCpuWorker"
    # vLLM can pin threads only on architectures that it knows.
    os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")
    # With any value here, ranks may share a NUMA node. With "0", nothing else changes.
    os.environ.setdefault("VLLM_CPU_SIM_MULTI_NUMA", "0")
    if parallel.nnodes == 1:
        # Ranks meet on loopback, which needs no resolvable host name and opens no outside port.
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")
