"""Chooses each layer's method from the checkpoint, the options and the device."""

from collections.abc import Mapping, Sequence

import torch
from torch import nn
from vllm.config import CUDAGraphMode, VllmConfig, get_current_vllm_config
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase
from vllm.platforms import current_platform

from .checkpoints.scheme import Kind, Reader, Scheme, Site
from .linear import W4A8LinearMethod
from .moe import W4A8MoEMethod
from .options import NAME, Options
from .sites import checkpoint_parts, kind_of


def method_for(
    layer: nn.Module, name: str, reader: Reader, fusions: Mapping[str, Sequence[str]]
) -> QuantizeMethodBase | None:
    """Our method, or what vLLM takes to mean that the layer stays unquantized."""
    if not isinstance(layer, LinearBase | RoutedExperts):
        return None
    config = get_current_vllm_config()
    options = Options.parse(config.additional_config)
    site = Site(
        name, kind_of(layer, name), checkpoint_parts(layer, name, fusions), config.model_config.is_moe
    )
    scheme = None if site.kind is Kind.ROUTER else reader.scheme(site, options)
    if scheme is None:
        return UnquantizedLinearMethod() if isinstance(layer, LinearBase) else None
    kernels = "reference" if current_platform.is_cpu() else options.kernels
    if not current_platform.is_cpu():
        _check_gpu(config, scheme, kernels == "reference")
    strict = config.load_config.load_format != "dummy"
    if isinstance(layer, RoutedExperts):
        return W4A8MoEMethod(layer, site, scheme, kernels, strict)
    return W4A8LinearMethod(site, scheme, kernels, strict)


def _check_gpu(config: VllmConfig, scheme: Scheme, reference: bool) -> None:
    if not current_platform.is_cuda():
        raise ValueError(f"{NAME} runs on NVIDIA GPUs, not on {current_platform.device_name}")
    if reference and config.compilation_config.cudagraph_mode != CUDAGraphMode.NONE:
        raise ValueError(f'{NAME}: "kernels": "reference" cannot run in CUDA graphs; add --enforce-eager')
    if scheme.activation_dtype == torch.float8_e4m3fn and not current_platform.has_device_capability(89):
        raise ValueError(f'{NAME}: FP8 activations need compute capability 8.9; set "activations": "int8"')
