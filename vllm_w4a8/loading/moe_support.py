"""The features of a vLLM MoE layer: its activation, what is refused, and what keeps top-k with vLLM."""

from collections.abc import Mapping
from dataclasses import replace
from enum import Enum
from inspect import ismethod
from typing import Any, TypeVar

from torch import Tensor
from vllm import envs
from vllm.config import VllmConfig
from vllm.model_executor.layers.fused_moe import MoERunner, RoutedExperts
from vllm.model_executor.layers.fused_moe.activation import MoEActivation

from ..architectures import SCALED_SOFTMAX
from ..kernels.moe import Activation, Scoring

_Key = TypeVar("_Key")
# vLLM's own routers, which do what a layer's fields say.
_ROUTERS = ("FusedTopKRouter", "FusedTopKBiasRouter", "GroupedTopKRouter", "CustomRoutingRouter", "CPURouter")

# By the values of `MoEActivation`, with the parameters that vLLM gives each unless the model has others.
_ACTIVATIONS = {
    **{name: Activation(name) for name in ("silu", "gelu", "gelu_tanh", "relu2", "situ")},
    **{f"{name}_no_mul": Activation(name, gated=False) for name in ("silu", "gelu", "gelu_tanh", "relu2")},
    "swigluoai": Activation(alpha=1.702, beta=1.0, limit=7.0),
    "swigluoai_uninterleave": Activation(),
    "swiglustep": Activation(limit=7.0, clamps_result=True),
}


class RouterNeed(Enum):
    """Why vLLM's router must choose the experts. The values are for the summary."""

    CUSTOM = "custom routing"
    HASH = "hash routing"
    UNCLEAR = "uneven groups, or a scale that vLLM's routers treat differently"
    SIMULATED = "simulated routing"
    DISPATCH = "tokens move between ranks"
    BALANCING = "load balancing"
    LORA = "LoRA"
    RETURNED = "routed experts are returned"
    NO_KERNEL = "not fused for this router and back end"


def activation_of(layer: RoutedExperts) -> Activation:
    moe = layer.moe_config
    given: dict[str, Any] = dict(limit=moe.swiglu_limit, alpha=moe.swiglu_alpha, beta=moe.swiglu_beta)
    if moe.activation == MoEActivation.SITU:
        given = dict(gate_cap=moe.activation_situ_beta)
        if (moe.activation_situ_linear_beta or 0) > 0:
            given["up_cap"] = moe.activation_situ_linear_beta
    given = {key: float(value) for key, value in given.items() if value is not None}
    return replace(_ACTIVATIONS[moe.activation.value], **given)


def interleaves(layer: RoutedExperts) -> bool:
    """Whether gate and up rows alternate in the checkpoint."""
    return layer.moe_config.activation == MoEActivation.SWIGLUOAI


def unsupported_feature(layer: RoutedExperts) -> str | None:
    moe, parallel = layer.moe_config, layer.moe_config.moe_parallel_config
    batched = moe.activation_format.is_batched
    name, base = moe.activation.value, _ACTIVATIONS.get(moe.activation.value)
    swiglu = base is not None and base.function == "silu" and base.gated
    tuned = moe.swiglu_limit is not None or moe.swiglu_alpha not in (None, 1.0) or moe.swiglu_beta
    return first_present(
        {
            f"the expert activation {name!r}": base is None,
            f"swiglu_limit, swiglu_alpha or swiglu_beta with the activation {name!r}": tuned and not swiglu,
            "the activation 'situ' without activation_situ_beta": name == "situ"
            and not moe.activation_situ_beta,
            "shared experts fused into the routed ones": layer.expert_map_manager.num_fused_shared_experts,
            "LoRA together with --enable-eplb": moe.is_lora_enabled and parallel.enable_eplb,
            f"--moe-backend {moe.moe_backend}: it brings its own kernels": moe.moe_backend != "auto",
            f"--all2all-backend {parallel.all2all_backend}": batched or parallel.use_passthrough_all2all,
        }
    )


def scoring_of(layer: RoutedExperts) -> Scoring:
    groups = (layer.num_expert_group or 1, layer.topk_group or 1) if layer.use_grouped_topk else (1, 1)
    return Scoring(layer.scoring_func, *groups, float(layer.routed_scaling_factor))


def is_plain(layer: RoutedExperts) -> bool:
    return scoring_of(layer).is_plain(layer.e_score_correction_bias is not None)


def expert_scales_of(layer: RoutedExperts) -> Tensor | None:
    """None unless the model's own routing function is a `SCALED_SOFTMAX`."""
    function: Any = layer.custom_routing_function
    name = ismethod(function) and SCALED_SOFTMAX.get(f"{function.__module__}.{function.__qualname__}")
    return getattr(function.__self__, name) if name and layer.renormalize and is_plain(layer) else None


def routes_as_declared(runner: Any) -> bool:
    """A model may bring a router of its own, or a runner that expects vLLM's router to be called."""
    router = runner.router
    stock = type(router).__name__ in _ROUTERS and getattr(router, "bias_vl", None) is None
    own = getattr(router, "custom_routing_function", None)
    stock = stock and own in (None, runner.routed_experts.custom_routing_function)
    return stock and (is_plain(runner.routed_experts) or type(runner) is MoERunner)


def moves_tokens(moe: Any) -> bool:
    """Whether, by its `FusedMoEConfig`, a layer's experts get tokens of other ranks."""
    all_to_all = moe.moe_parallel_config.use_all2all_kernels
    return moe.dp_size > 1 or moe.pcp_size > 1 or moe.is_sequence_parallel or all_to_all


def need_for_router(layer: RoutedExperts, config: VllmConfig) -> RouterNeed | None:
    """It does what no `Scoring` does, or others use its ids. See also `routes_as_declared`."""
    scoring = scoring_of(layer)
    # With neither groups nor a bias, vLLM drops the scale on a GPU.
    drops_scale = scoring.scale != 1 and not layer.use_grouped_topk and layer.e_score_correction_bias is None
    moe, parallel = layer.moe_config, layer.moe_config.moe_parallel_config
    return first_present(
        {
            RouterNeed.CUSTOM: (layer.custom_routing_function is not None and expert_scales_of(layer) is None)
            or moe.require_decomposed_backend
            or not (is_plain(layer) or type(layer) is RoutedExperts),
            RouterNeed.HASH: moe.has_hash_routing,
            RouterNeed.UNCLEAR: drops_scale or not scoring.suits(moe.num_logical_experts, layer.top_k),
            RouterNeed.SIMULATED: envs.VLLM_MOE_ROUTING_SIMULATION_STRATEGY,
            RouterNeed.DISPATCH: moves_tokens(moe),
            RouterNeed.BALANCING: parallel.enable_eplb,
            RouterNeed.LORA: moe.is_lora_enabled,
            RouterNeed.RETURNED: config.aux_output_config.enable_return_routed_experts,
        }
    )


def first_present(features: Mapping[_Key, object]) -> _Key | None:
    return next((feature for feature, present in features.items() if present), None)
