"""Which features of a vLLM MoE layer the experts cannot run, and which keep top-k out of their kernels."""

from collections.abc import Mapping

from vllm import envs
from vllm.config import VllmConfig
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.config import RoutingMethodType
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEActivationFormat

_SOFTMAX_TOP_K = (RoutingMethodType.Default, RoutingMethodType.RenormalizeNaive)


def unsupported_feature(layer: RoutedExperts) -> str | None:
    moe, parallel = layer.moe_config, layer.moe_config.moe_parallel_config
    silu = moe.activation == MoEActivation.SILU
    batched = moe.activation_format != FusedMoEActivationFormat.Standard
    return _first(
        {
            f"the expert activation {moe.activation.value!r}, only gated SiLU": not silu,
            "a clamped expert activation (swiglu_limit)": moe.swiglu_limit is not None,
            "swiglu_alpha": moe.swiglu_alpha not in (None, 1.0),
            "swiglu_beta": moe.swiglu_beta not in (None, 0.0),
            "expert bias": moe.has_bias,
            "the router weight on the experts' input": layer.apply_router_weight_on_input,
            "shared experts fused into the routed ones": layer.expert_map_manager.num_fused_shared_experts,
            "LoRA in a model with quantized experts": moe.is_lora_enabled,
            f"--moe-backend {moe.moe_backend}: it brings its own kernels": moe.moe_backend != "auto",
            f"--all2all-backend {parallel.all2all_backend}": batched or parallel.use_passthrough_all2all,
        }
    )


def need_for_router(layer: RoutedExperts, config: VllmConfig) -> str | None:
    """Why vLLM's router must choose the experts: it does more than a softmax top-k, or others use its ids."""
    moe, parallel = layer.moe_config, layer.moe_config.moe_parallel_config
    moved = moe.dp_size > 1 or moe.pcp_size > 1 or moe.is_sequence_parallel or parallel.use_all2all_kernels
    return _first(
        {
            "custom routing": layer.custom_routing_function is not None or moe.require_decomposed_backend,
            "hash routing": moe.has_hash_routing,
            "grouped routing": layer.use_grouped_topk,
            "biased routing": layer.e_score_correction_bias is not None,
            "scaled routing": layer.routed_scaling_factor != 1.0,
            "not softmax": layer.scoring_func != "softmax" or moe.routing_method not in _SOFTMAX_TOP_K,
            "simulated routing": envs.VLLM_MOE_ROUTING_SIMULATION_STRATEGY,
            "tokens move between ranks": moved,
            "load balancing": parallel.enable_eplb,
            "LoRA": moe.is_lora_enabled,
            "routed experts are returned": config.aux_output_config.enable_return_routed_experts,
        }
    )


def _first(features: Mapping[str, object]) -> str | None:
    return next((feature for feature, present in features.items() if present), None)
