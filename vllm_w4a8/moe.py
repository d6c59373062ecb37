"""Routed experts with INT4 weights and 8-bit activations.

A layer with plain softmax routing takes the router's logits, through vLLM's monolithic interface, and does
top-k in its own kernel. Any other is a step of vLLM's modular kernel.
"""

from dataclasses import replace
from types import MethodType
from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase, RoutedExperts
from vllm.model_executor.layers.fused_moe import modular_kernel as mk
from vllm.model_executor.layers.fused_moe.all2all_utils import maybe_make_prepare_finalize
from vllm.model_executor.layers.fused_moe.config import FusedMoEQuantConfig
from vllm.model_executor.layers.fused_moe.experts.lora_context import MoELoRAContext
from vllm.model_executor.layers.fused_moe.router.base_router import get_moe_padding_mask
from vllm.model_executor.model_loader.reload.layerwise import initialize_online_processing
from vllm.v1.worker.workspace import current_workspace_manager

from .activations import attached
from .checkpoints.scheme import Role, Scheme, Site, Stored
from .columns import gate_up_rows, take_rows
from .expert_loading import DOWN, GATE_UP, load_projection, local_parts
from .kernels import ops
from .kernels.routing import Chosen, Logits
from .kernels.variants import Activation, Adapter, InputMap, Variant
from .kernels.weights import Int4Weight, KernelWeight
from .method import W4A8Method, logger
from .modular import W4A8Experts
from .moe_features import activation_of, interleaves, need_for_router, unsupported_feature
from .options import NAME
from .staging import Columns, Staging, kernel_weight, set_optional, set_parameter
from .vllm_internals import expert_routing_tables, make_adaptable, set_input_quant_key

_BIAS = Stored("bias", Role.BIAS)

_LOST_HAND_OVER = (
    f"{NAME}: tokens were moved between the norm and the experts, as data and sequence parallelism do, "
    'so the experts quantize them again. Results are the same; "hoist": false saves the repeat.'
)


class W4A8MoEMethod(W4A8Method, FusedMoEMethodBase):
    def __init__(
        self,
        layer: RoutedExperts,
        site: Site,
        scheme: Scheme,
        kernels: str,
        strict: bool,
        exact: bool = False,
    ) -> None:
        if feature := unsupported_feature(layer):
            raise ValueError(f"{NAME} does not support {feature} ({site.name})")
        FusedMoEMethodBase.__init__(self, layer.moe_config)
        if layer.apply_router_weight_on_input:  # static scales fit the weighted input, which we never make
            scheme = scheme.per_token()
        W4A8Method.__init__(self, site, scheme, kernels, strict, exact)
        self.activation = activation_of(layer)
        # Plain gated SiLU happens in the gate/up product. Anything else takes a kernel of its own.
        self.plain = self.activation == Activation() and not (
            self.moe.has_bias or layer.apply_router_weight_on_input or self.moe.is_lora_enabled
        )
        self.lora: MoELoRAContext | None = None  # vLLM's adapters, once it has wrapped the layer
        self.balanced = self.moe.moe_parallel_config.enable_eplb  # vLLM moves experts between ranks
        self.need_for_router = need_for_router(layer, get_current_vllm_config())
        self.expects_hand_over = False  # a hoisted norm feeds this layer
        # Counted as Python runs, so a CUDA graph counts when it is captured and not when it is replayed.
        self.calls = self.hand_overs = 0

    def create_weights(  # type: ignore[override]  # vLLM's two base classes disagree
        self,
        layer: RoutedExperts,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        **extra_weight_attrs: Any,
    ) -> None:
        if hidden_size != self.moe.hidden_dim_unpadded:
            raise ValueError(f"{NAME} does not support an all-to-all back end that pads the hidden size")
        width = intermediate_size_per_partition
        part_rows = {GATE_UP: [width] * (1 + self.activation.gated), DOWN: [hidden_size]}
        self.weight_count = num_experts * (2 + self.activation.gated) * width * hidden_size
        columns = {
            GATE_UP: Columns(0, hidden_size, hidden_size),
            DOWN: Columns(self.moe.tp_rank * width, width, self.moe.intermediate_size),
        }
        for prefix, scheme in (GATE_UP, self.scheme), (DOWN, self.scheme.down or self.scheme):
            if self.moe.has_bias:
                scheme = replace(scheme, tensors=(*scheme.tensors, _BIAS))
            parts = local_parts(layer, prefix)
            staging = Staging(self.site.name, prefix, scheme, columns[prefix], parts, self.strict)
            # Every rank must quantize a token alike, so each keeps the input scales of all gates and ups.
            scaled = [layer.global_num_experts] if prefix == GATE_UP else []
            loader = MethodType(load_projection, layer)
            staging.create(layer, [num_experts], part_rows[prefix], params_dtype, loader, scaled)
            self.stagings[prefix] = staging
        set_input_quant_key(layer, self.key)
        if self.moe.is_lora_enabled:
            make_adaptable(layer)
        if self.uses_meta_device:
            initialize_online_processing(layer)

    @property
    def supports_eplb(self) -> bool:
        """Every parameter has a row for each expert, but for `w13_input_scale`, which vLLM leaves alone."""
        return True

    def build(self, layer: Any) -> None:
        self._prepare_matrices(layer)
        if self.layout:  # a reload keeps the first load's dispatch
            return
        self.moe_quant_config = config = self.get_fused_moe_quant_config(layer)
        gate_up, _ = self.weights(layer)
        if not self.need_for_router and not ops.fuses_top_k(gate_up, layer.global_num_experts, layer.top_k):
            self.need_for_router = "not fused for this shape and back end"
        if self.need_for_router:
            tables = expert_routing_tables(layer)
            dispatch = maybe_make_prepare_finalize(self.moe, config, tables, allow_new_interface=True)
            assert dispatch is not None
            self.moe_kernel = mk.FusedMoEKernel(dispatch, W4A8Experts(self, layer, config))

    def _prepare_matrices(self, layer: Any) -> None:
        """The down matrix first, because the gate and up rows take on the order of its columns."""
        down = self.stagings[DOWN].take(layer)
        assert isinstance(down.weight, Int4Weight)
        self.prepare(layer, DOWN, down.weight)
        order, factors, down_bias, down_scales = (
            down.inputs.order,
            down.inputs.factors,
            down.bias,
            down.input_scales,
        )
        del down
        gate_up = self.stagings[GATE_UP].take(layer)
        weight, bias = gate_up.weight, gate_up.bias
        assert isinstance(weight, Int4Weight)
        if order is not None or interleaves(layer):
            rows = gate_up_rows(weight, order, self.activation.gated, interleaves(layer))
            weight = take_rows(weight, rows)
            bias = None if bias is None else bias.gather(1, rows.clamp(min=0)) * (rows >= 0)
        if self.plain and factors is not None:  # silu(gate) * up is linear in up, whose scales take them
            weight.scales[:, weight.rows // 2 :] *= factors[..., None]
        self.prepare(layer, GATE_UP, weight, gated=self.plain)
        self.formats[DOWN] = self.formats.pop(DOWN)  # listed in the order in which they run
        # Experts that share a pre-quant scale now may be joined by one that does not.
        self.keep_inputs(layer, gate_up.inputs if self.balanced else gate_up.inputs.shared())
        if not self.plain:
            set_optional(layer, "gate_up_bias", bias)
            set_optional(layer, "down_bias", down_bias if self.moe.tp_rank == 0 else None)  # ranks are summed
            set_optional(layer, "down_factors", factors)
            set_optional(layer, "adapter_order", order if self.moe.is_lora_enabled else None)
        if gate_up.input_scales is not None and down_scales is not None:
            # A token is quantized once for all its experts; the widest range clips for none of them.
            set_parameter(layer, "w13_input_scale", gate_up.input_scales.amax().reshape(1))
            set_parameter(layer, "w2_expert_input_scales", down_scales.flatten())

    def get_fused_moe_quant_config(self, layer: RoutedExperts) -> FusedMoEQuantConfig:
        """Tokens reach the experts unquantized, so vLLM's dispatch needs no types or scales of ours."""
        return FusedMoEQuantConfig.make(weight_dtype="int4")

    def describe(self) -> str:
        top_k = f"vLLM's top-k ({self.need_for_router})" if self.need_for_router else "fused top-k"
        steps = [] if self.plain else [f"{self.moe.activation.value} in its own kernel"]
        steps += ["LoRA"] if self.moe.is_lora_enabled else []
        return f"{super().describe()} with {' and '.join((*steps, top_k))}"

    @property
    def is_monolithic(self) -> bool:
        return self.need_for_router is None

    def apply_monolithic(
        self, layer: RoutedExperts, x: Tensor, router_logits: Tensor, input_ids: Tensor | None = None
    ) -> Tensor:
        routing = Logits(router_logits, layer.top_k, layer.renormalize, get_moe_padding_mask(len(x)))
        scratch = None
        if size := self.scratch_bytes(layer, len(x)):
            (scratch,) = current_workspace_manager().get_simultaneous(((size,), torch.uint8))
        out = x.new_empty(x.shape)
        self.run(layer, x, routing, out, layer.expert_map, scratch)
        return out

    def apply(  # type: ignore[override]
        self,
        layer: Any,
        x: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        shared_experts: Any,
        shared_experts_input: Tensor | None,
    ) -> Any:
        assert self.moe_kernel is not None
        return self.moe_kernel.apply(
            x,
            layer.w13_values,
            layer.w2_values,
            topk_weights,
            topk_ids,
            activation=layer.activation,
            global_num_experts=layer.global_num_experts,
            expert_map=layer.expert_map,
            apply_router_weight_on_input=False,  # our op does that, on the products
            shared_experts=shared_experts,
            shared_experts_input=shared_experts_input,
        )

    def weights(self, layer: RoutedExperts) -> tuple[KernelWeight, KernelWeight]:
        gate_up, down = (kernel_weight(layer, prefix, self.formats[prefix]) for prefix in (GATE_UP, DOWN))
        return gate_up, down

    def scratch_bytes(self, layer: RoutedExperts, tokens: int) -> int:
        return ops.moe_scratch_bytes(
            tokens, layer.top_k, *self.weights(layer), self.moe.in_dtype, self.gathers
        )

    def run(
        self,
        layer: Any,
        x: Tensor,
        routing: Chosen | Logits,
        out: Tensor,
        expert_map: Tensor | None,
        scratch: Tensor | None,
        adapter: Adapter | None = None,
    ) -> None:
        """Run the experts on the norm's quantized output if `x` carries it. Otherwise the op quantizes."""
        self.calls += 1
        static, scale = self.scheme.static_input, None
        if (twin := attached(x)) is not None:
            self.hand_overs += 1
            x, scale = twin.data, twin.scale
        elif self.expects_hand_over:
            logger.warning_once(_LOST_HAND_OVER)
        ops.moe(
            x,
            scale,
            *self.weights(layer),
            routing,
            out,
            expert_map=expert_map,
            down_input_scale=layer.w2_expert_input_scales if static else None,
            scratch=scratch,
            input_scale=layer.w13_input_scale if static and scale is None else None,
            inputs=InputMap(layer.input_order, layer.input_factors)
            if self.maps_inputs and scale is None
            else None,
            variant=None if self.plain else self._variant(layer, adapter),
        )

    def _variant(self, layer: Any, adapter: Adapter | None) -> Variant:
        tensors = layer.gate_up_bias, layer.down_bias, layer.down_factors
        return Variant(self.activation, *tensors, layer.apply_router_weight_on_input, adapter)
