"""Chooses each layer's method from the checkpoint, the options and the device."""

import copy
from collections.abc import Mapping, Sequence

from torch import nn
from vllm import envs
from vllm.config import VllmConfig, get_current_vllm_config
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig, QuantizeMethodBase
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.platforms import current_platform

from .checkpoints.checkpoint import Checkpoint, check_experts_can_load
from .checkpoints.names import needs_floats
from .checkpoints.scheme import Foreign, Kind, Scheme, Site
from .checkpoints.unquantized import UnquantizedReader
from .kernels.plans import forbid_split_k
from .linear import W4A8LinearMethod
from .method import logger
from .moe import W4A8MoEMethod
from .options import NAME, Options
from .refusals import check_card, check_engine
from .sites import checkpoint_parts, kind_of


def method_for(
    layer: nn.Module, name: str, checkpoint: Checkpoint | None, fusions: Mapping[str, Sequence[str]]
) -> QuantizeMethodBase | None:
    """Our method, one of vLLM's, or what vLLM takes to mean that the layer stays unquantized."""
    if not isinstance(layer, LinearBase | RoutedExperts):
        return _method_for_other(layer, name, checkpoint) if checkpoint else None
    config = get_current_vllm_config()
    options = Options.parse(config.additional_config)
    has_bias = layer.has_bias if isinstance(layer, LinearBase) else layer.moe_config.has_bias
    parts = checkpoint_parts(layer, name, fusions)
    site = Site(name, kind_of(layer, name), parts, config.model_config.is_moe, has_bias)
    scheme = (checkpoint or UnquantizedReader()).scheme(site, options)
    if isinstance(scheme, Foreign):
        return _foreign_method(layer, name, scheme)
    if scheme is None:
        fused = checkpoint and site.kind is not Kind.ROUTER and not needs_floats(name)
        if checkpoint and fused and checkpoint.widened.intersection(checkpoint.modules_of(site)):
            misread = any(map(checkpoint.is_misread, checkpoint.modules_of(site)))
            cause = (
                "vLLM reorders %s as if it were floats"
                if misread
                else "the parts of %s differ in their schemes"
            )
            logger.warning(f"%s: {cause}, so it runs at 16 bits", NAME, name)
        return UnquantizedLinearMethod() if isinstance(layer, LinearBase) else None
    kernels = _kernels(config, scheme, options)
    strict = config.load_config.load_format != "dummy"
    if isinstance(layer, RoutedExperts):
        if strict:
            check_experts_can_load(config.model_config.hf_text_config.model_type)
        return W4A8MoEMethod(layer, site, scheme, kernels, strict, options.exact_scales)
    return W4A8LinearMethod(site, scheme, kernels, strict, options.exact_scales)


def stock_config(scheme: Foreign) -> QuantizationConfig:
    """vLLM's own config for a scheme. Some of those change the dict that they are given."""
    return get_quantization_config(scheme.method).from_config(copy.deepcopy(scheme.config))


def _foreign_method(layer: nn.Module, name: str, scheme: Foreign) -> QuantizeMethodBase | None:
    if current_platform.is_cpu() and (scheme.label != "FP8 x FP8" or not isinstance(layer, LinearBase)):
        raise ValueError(f"{NAME}: {name} is {scheme.describe()}, which needs a GPU")
    stock = stock_config(scheme)
    vars(layer).update(quant_config=stock, w4a8_foreign=scheme.describe())
    return stock.get_quant_method(layer, name)


def _method_for_other(layer: nn.Module, name: str, checkpoint: Checkpoint) -> QuantizeMethodBase | None:
    if isinstance(layer, Attention | MLAAttention) and (cache := checkpoint.format.kv_cache):
        return stock_config(cache).get_quant_method(layer, name)
    if isinstance(layer, VocabParallelEmbedding) and (module := checkpoint.in_model.get(name)):
        scheme = checkpoint.scheme_of(module)
        return _foreign_method(layer, name, scheme) if isinstance(scheme, Foreign) else None
    return None


def _kernels(config: VllmConfig, scheme: Scheme, options: Options) -> str:
    """The kernels to ask for, once it is clear that they can run here."""
    if current_platform.is_cpu():
        check_engine(config, reference=False)  # CPU mode's platform refuses what its references cannot do
        return "reference"
    capability = current_platform.is_cuda() and current_platform.get_device_capability()
    if not capability:
        raise ValueError(f"{NAME} runs on NVIDIA GPUs, not on {current_platform.device_name}")
    check_card(capability.to_int(), scheme.activation_dtype)
    check_engine(config, options.kernels == "reference")
    if envs.VLLM_BATCH_INVARIANT:
        forbid_split_k()
    return options.kernels
