"""Routed experts with 4-bit weights and 8-bit activations.

A layer whose routing our kernels know takes the router's logits, through vLLM's monolithic interface, and
does top-k itself. Any other is a step of vLLM's modular kernel.
"""

from collections.abc import Collection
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
from vllm.v1.worker.ubatch_utils import create_sm_control_context
from vllm.v1.worker.ubatching import dbo_enabled
from vllm.v1.worker.workspace import current_workspace_manager

from ..checkpoints.scheme import Role, Scheme, TensorSpec
from ..compat.internals import expert_routing_tables, make_adaptable
from ..errors import NAME, warn_once
from ..kernels import ops
from ..kernels.moe import Adapter, Epilogue, MoECall, RouterLogits, TopK
from ..kernels.weights import ByteWeight, InputMap, KernelWeight
from ..loading.act_order import gate_up_rows, take_rows
from ..loading.experts import DOWN, GATE_UP, load_projection, local_parts
from ..loading.moe_support import (
    RouterNeed,
    activation_of,
    expert_scales_of,
    interleaves,
    need_for_router,
    routes_as_declared,
    scoring_of,
    unsupported_feature,
)
from ..loading.shard import Columns, Loaded, Staging, set_optional, set_parameter
from ..planning.layers import LayerInfo, intermediate_size
from .base import Settings, W4A8Method, kernel_weight
from .moe_modular import W4A8Experts
from .moe_norm import NextNorm
from .moe_shared import FusedShared
from .moe_wide import dequantized, wide_config, wide_experts
from .outliers import Outlier, Remedy, rescale_intermediate, row_sizes, with_bias
from .quant_activation import attached

_BIAS = TensorSpec("bias", Role.BIAS)

_LOST_HAND_OVER = (
    f"{NAME}: tokens were moved between the norm and the experts, as data and sequence parallelism do, "
    'so the experts quantize them again. Results are the same; "hoist": false saves the repeat.'
)


class W4A8MoEMethod(W4A8Method, FusedMoEMethodBase):
    def __init__(self, layer: RoutedExperts, info: LayerInfo, scheme: Scheme, settings: Settings) -> None:
        if feature := unsupported_feature(layer):
            raise ValueError(f"{NAME} does not support {feature} ({info.name})")
        FusedMoEMethodBase.__init__(self, layer.moe_config)
        if layer.apply_router_weight_on_input:  # static scales fit the weighted input, which we never make
            scheme = scheme.per_token(scheme.activation.element)
        W4A8Method.__init__(self, info, scheme, settings)
        self.activation = activation_of(layer)
        down, biased = scheme.down or scheme, self.moe.has_bias
        self.fused = not (  # the gate/up GEMM activates; otherwise there is an `Epilogue`
            layer.apply_router_weight_on_input
            or self.moe.is_lora_enabled
            or (down.kept(Role.FACTORS) and (biased or not self.activation.linear_in_up))
            or (biased and down.activation.static)
        )
        self.lora: MoELoRAContext | None = None  # vLLM's adapters, once it has wrapped the layer
        self.balanced = self.moe.moe_parallel_config.enable_eplb  # vLLM moves experts between ranks
        self.need_for_router = need_for_router(layer, get_current_vllm_config())
        self.scoring = scoring_of(layer)
        self.runners = get_current_vllm_config().compilation_config.static_forward_context
        parallel = get_current_vllm_config().parallel_config
        overlaps = (
            parallel.use_ubatching and settings.target.capability is not None and settings.target.present
        )
        self.spare_sms = create_sm_control_context(parallel).comm_sms if overlaps else 0  # for dispatch
        self.intermediate = Outlier()  # the worst in any expert's, if it `measures`
        self.expects_hand_over = False  # a hoisted norm feeds this layer
        self.shared: FusedShared | None = None  # a shared expert that a few tokens' call computes too
        self.next_norm: NextNorm | None = None  # if the sum may compute the norm that follows it
        # Counted as Python runs, so a CUDA graph counts when it is captured and not when it is replayed.
        self.calls = self.hand_overs = 0

    def maybe_roundup_sizes(
        self, hidden_size: int, intermediate_size_per_partition: int, act_dtype: Any, moe_parallel_config: Any
    ) -> tuple[int, int]:
        """Our kernels take any width, so they drop what the model has added to it."""
        width = intermediate_size(self.moe) // self.moe.tp_size
        return super().maybe_roundup_sizes(hidden_size, width, act_dtype, moe_parallel_config)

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
        columns = {
            GATE_UP: Columns(0, hidden_size, hidden_size),
            DOWN: Columns(self.moe.tp_rank * width, width, intermediate_size(self.moe)),
        }
        for prefix, scheme in (GATE_UP, self.scheme), (DOWN, self.scheme.down or self.scheme):
            if self.moe.has_bias:
                scheme = replace(scheme, tensors=(*scheme.tensors, _BIAS))
            parts = local_parts(layer, prefix)
            staging = Staging(self.info.name, prefix, scheme, columns[prefix], parts, self.settings.strict)
            # Every rank must quantize a token alike, so each keeps the input scales of all gates and ups.
            scaled = [layer.global_num_experts] if prefix == GATE_UP else []
            loader = MethodType(load_projection, layer)
            staging.create(layer, [num_experts], part_rows[prefix], params_dtype, loader, scaled)
            self.stagings[prefix] = staging
        self.advertise(layer)
        if self.moe.is_lora_enabled:
            make_adaptable(layer)
        if self.uses_meta_device:
            initialize_online_processing(layer)

    @property
    def supports_eplb(self) -> bool:
        """Every parameter has a row for each expert, but for `w13_input_scale`, which vLLM leaves alone."""
        return True

    def take(self, layer: Any, prefix: str) -> Loaded:
        if not (self.adapts and self.measures):
            return super().take(layer, prefix)
        if self._can_rescale(layer):
            for staging in self.stagings.values():
                staging.widen(layer)
            self.remedies.pop(Remedy.RESCALED, None)  # of the weights before a reload
            if ratio := rescale_intermediate(layer.w13_weight.data, layer.w2_weight.data):
                self.remedies[Remedy.RESCALED] = Outlier(ratio, ratio, self.info.name)
        loaded = super().take(layer, prefix)
        if prefix == GATE_UP:
            sizes = with_bias(row_sizes(loaded.weight), loaded.bias)
            if self.activation.gated:
                gate, up = (sizes[:, ::2], sizes[:, 1::2]) if interleaves(layer) else sizes.chunk(2, -1)
                sizes = gate * up
            sizes = sizes.square() if self.activation.function == "relu2" else sizes
            self.intermediate = Outlier.among(sizes, self.info.name)
        return loaded

    def _can_rescale(self, layer: Any) -> bool:
        """Both matrices are still floats, the intermediate is linear in up, and no adapter knows it."""
        linear = self.activation.linear_in_up and not (self.moe.has_bias or self.moe.is_lora_enabled)
        return linear and self.scheme.rounds and bool(layer.w13_weight.numel() and layer.w2_weight.numel())

    def predicted(self) -> Outlier:
        return max(super().predicted(), self.intermediate)

    def build(self, layer: Any) -> None:
        (self._widen_matrices if self.wide else self._prepare_matrices)(layer)
        if self.layout:  # a reload keeps the first load's dispatch
            return
        self.moe_quant_config = config = self.get_fused_moe_quant_config(layer)
        self._choose_router(layer)
        if self.need_for_router:
            tables = expert_routing_tables(layer)
            dispatch = maybe_make_prepare_finalize(self.moe, config, tables, allow_new_interface=True)
            assert dispatch is not None
            target = self.settings.target
            experts = wide_experts(layer, config, target) if self.wide else W4A8Experts(self, layer, config)
            self.moe_kernel = mk.FusedMoEKernel(dispatch, experts)

    def _choose_router(self, layer: Any) -> None:
        """vLLM makes the runner after the experts."""
        if self.need_for_router:
            return
        runner, sizes = self.runners[layer.layer_name], (layer.global_num_experts, layer.top_k)
        self.router = runner.router
        if not routes_as_declared(runner):
            self.need_for_router = RouterNeed.CUSTOM
        elif self.wide or not ops.fuses_top_k(self.formats[GATE_UP], *sizes):
            self.need_for_router = RouterNeed.NO_KERNEL

    def foresee(self, layer: Any, leaves: Collection[str]) -> list[str]:
        (k, first, reorders), (width, second, _) = (self.stagings[p].foresee() for p in (GATE_UP, DOWN))
        experts, n = layer.local_num_experts, width * (1 + self.activation.gated)
        self._foresee_format(GATE_UP, experts, n, k, first, gated=self.fused and self.activation.gated)
        self._foresee_format(DOWN, experts, layer.hidden_size, width, second)
        self._choose_router(layer)
        return self._foresee_inputs(layer, reorders, leaves)

    def traced_facts(self) -> tuple[object, ...]:
        return *super().traced_facts(), self.need_for_router, self.fused, self.shared is not None

    def _widen_matrices(self, layer: Any) -> None:
        for prefix, bias in (DOWN, "down_bias"), (GATE_UP, "gate_up_bias"):
            loaded, columns = self.loaded(layer, prefix), self.stagings[prefix].columns.count
            set_parameter(layer, prefix + "values", dequantized(loaded, columns, self.moe.in_dtype))
            summed = prefix == DOWN and self.moe.tp_rank > 0  # the first rank adds it for all
            set_optional(layer, bias, None if summed else loaded.bias)

    def _prepare_matrices(self, layer: Any) -> None:
        """The down matrix first, because the gate and up rows take on the order of its columns."""
        down = self.loaded(layer, DOWN)
        assert not isinstance(down.weight, ByteWeight)
        self.prepare(layer, DOWN, down.weight)
        order, factors, down_bias, down_scales = (
            down.inputs.perm,
            down.inputs.pre_quant_scale,
            down.bias,
            down.input_scales,
        )
        del down
        gate_up = self.loaded(layer, GATE_UP)
        weight, bias = gate_up.weight, gate_up.bias
        assert not isinstance(weight, ByteWeight)
        if order is not None or interleaves(layer):
            rows = gate_up_rows(weight, order, self.activation.gated, interleaves(layer))
            weight = take_rows(weight, rows)
            bias = None if bias is None else bias.gather(1, rows.clamp(min=0)) * (rows >= 0)
        if self.fused and factors is not None:  # the intermediate is linear in up, whose scales take them
            weight.scales[:, weight.rows // 2 :] *= factors[..., None]
        self.prepare(layer, GATE_UP, weight, gated=self.fused and self.activation.gated)
        self.formats[DOWN] = self.formats.pop(DOWN)  # listed in the order in which they run
        # Experts that share a pre-quant scale now may be joined by one that does not.
        self.keep_inputs(layer, gate_up.inputs if self.balanced else gate_up.inputs.shared())
        set_optional(layer, "gate_up_bias", bias)
        set_optional(layer, "down_bias", down_bias if self.moe.tp_rank == 0 else None)  # ranks are summed
        if not self.fused:
            set_optional(layer, "down_factors", factors)
            set_optional(layer, "adapter_order", order if self.moe.is_lora_enabled else None)
        if gate_up.input_scales is not None:
            # A token is quantized once for all its experts; the widest range clips for none of them.
            set_parameter(layer, "w13_input_scale", gate_up.input_scales.amax().reshape(1))
        set_optional(layer, "w2_expert_input_scales", None if down_scales is None else down_scales.flatten())

    def get_fused_moe_quant_config(self, layer: RoutedExperts) -> FusedMoEQuantConfig:
        """Tokens reach the experts unquantized, so vLLM's dispatch needs no types or scales of ours."""
        return wide_config(layer) if self.wide else FusedMoEQuantConfig.make(weight_dtype="int4")

    @property
    def packed_bytes(self) -> int:
        if not self.wide:
            return super().packed_bytes
        weights = sum(sum(staging.part_rows) * staging.columns.count for staging in self.stagings.values())
        return self.moe.num_local_experts * weights * torch.bfloat16.itemsize

    def describe(self) -> str:
        if self.wide:
            return f"{self.scheme.weight.name} (dequantized) x 16 bits on vLLM's unquantized experts"
        top_k = f"vLLM's top-k ({self.need_for_router.value})" if self.need_for_router else "fused top-k"
        steps = [] if self.fused else [f"{self.moe.activation.value} in its own kernel"]
        steps += ["LoRA"] if self.moe.is_lora_enabled else []
        return f"{super().describe()} with {' and '.join((*steps, top_k))}"

    @property
    def is_monolithic(self) -> bool:
        return self.need_for_router is None

    def apply_monolithic(
        self, layer: RoutedExperts, x: Tensor, router_logits: Tensor, input_ids: Tensor | None = None
    ) -> Tensor:
        tokens = x.shape[0]
        routing = RouterLogits(
            router_logits,
            layer.top_k,
            layer.renormalize,
            padding=get_moe_padding_mask(tokens),
            scoring=self.scoring,
            bias=getattr(self.router, "e_score_correction_bias", None),
            expert_scales=expert_scales_of(layer),
        )
        scratch = None
        if size := self.scratch_bytes(tokens):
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
            # Our op does that itself, on the products.
            apply_router_weight_on_input=self.wide and layer.apply_router_weight_on_input,
            shared_experts=shared_experts,
            shared_experts_input=shared_experts_input,
        )

    def weights(self, layer: RoutedExperts) -> tuple[KernelWeight, KernelWeight]:
        gate_up, down = (kernel_weight(layer, prefix, self.formats[prefix]) for prefix in (GATE_UP, DOWN))
        return gate_up, down

    def scratch_bytes(self, tokens: int) -> int:
        formats, moe = self.formats, self.moe
        return ops.moe_scratch_bytes(
            tokens, moe.experts_per_token, formats[GATE_UP], formats[DOWN], moe.in_dtype, self.gathers
        )

    def run(
        self,
        layer: Any,
        x: Tensor,
        routing: TopK | RouterLogits,
        out: Tensor,
        expert_map: Tensor | None,
        scratch: Tensor | None,
        adapter: Adapter | None = None,
    ) -> None:
        """Run the experts on the norm's quantized output if `x` carries it. Otherwise the op quantizes."""
        self.calls += 1
        static, scale, unquantized = self.scheme.activation.static, None, x
        if (quantized := attached(x)) is not None:
            self.hand_overs += 1
            x, scale = quantized.data, quantized.scale
        elif self.expects_hand_over:
            warn_once(_LOST_HAND_OVER)
        mapped = self.maps_inputs and scale is None
        (gate_up, down), biased = self.weights(layer), self.moe.has_bias
        call = MoECall(
            x=x,
            x_scale=scale,
            gate_up=gate_up,
            down=down,
            routing=routing,
            out=out,
            activation=self.activation,
            gate_up_bias=layer.gate_up_bias if biased else None,
            down_bias=layer.down_bias if biased else None,
            expert_map=expert_map,
            input_scale=layer.w13_input_scale if static and scale is None else None,
            down_input_scale=layer.w2_expert_input_scales,
            input_map=InputMap(layer.input_order, layer.input_factors) if mapped else None,
            epilogue=None if self.fused else self._epilogue(layer, adapter),
            spare_sms=self.spare_sms if self.spare_sms and dbo_enabled() else 0,
            scratch=scratch,
        )
        if self.shared is not None:
            self.shared.join(call, unquantized)
        if self.next_norm is not None:
            final = self.shared is None or call.shared is not None or call.shared_output is not None
            self.next_norm.join(call, final)
        ops.moe(call)

    def _epilogue(self, layer: Any, adapter: Adapter | None) -> Epilogue:
        return Epilogue(
            down_pre_quant_scale=layer.down_factors,
            weight_on_input=layer.apply_router_weight_on_input,
            adapter=adapter,
        )
