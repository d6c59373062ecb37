"""Routed experts with INT4 weights and 8-bit activations, on vLLM's modular-kernel interface."""

from types import MethodType
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase, RoutedExperts
from vllm.model_executor.layers.fused_moe import modular_kernel as mk
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.all2all_utils import maybe_make_prepare_finalize
from vllm.model_executor.layers.fused_moe.config import FusedMoEQuantConfig
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import TopKWeightAndReduceNoOP
from vllm.model_executor.model_loader.reload.layerwise import initialize_online_processing

from .activations import attached
from .checkpoints.scheme import Role, Scheme, Site
from .kernels import ops
from .kernels.weights import Int4Weight, KernelWeight, ceil_div
from .method import W4A8Method, logger
from .options import NAME
from .staging import Columns, Staging, kernel_weight, set_parameter
from .vllm_internals import ModularExperts, expert_routing_tables, set_input_quant_key

_GATE_UP, _DOWN = "w13_", "w2_"
# vLLM's shard ids: the matrix that each goes to, and its place among that matrix's stacked parts.
_SHARDS = {"w1": (_GATE_UP, 0), "w3": (_GATE_UP, 1), "w2": (_DOWN, 0)}


class W4A8MoEMethod(W4A8Method, FusedMoEMethodBase):
    def __init__(self, layer: RoutedExperts, site: Site, scheme: Scheme, kernels: str, strict: bool) -> None:
        if feature := _unsupported(layer):
            raise ValueError(f"{NAME} does not support {feature} ({site.name})")
        FusedMoEMethodBase.__init__(self, layer.moe_config)
        W4A8Method.__init__(self, site, scheme, kernels, strict)
        self.expects_hand_over = False  # a hoisted norm feeds this layer
        # Counted as Python runs, so a CUDA graph counts when it is captured and not when it is replayed.
        self.calls = self.hand_overs = 0

    def create_weights(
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
        self.weight_count = num_experts * 3 * width * hidden_size
        columns = {
            _GATE_UP: Columns(0, hidden_size, hidden_size),
            _DOWN: Columns(self.moe.tp_rank * width, width, self.moe.intermediate_size),
        }
        self.stagings = {}
        for prefix, rows, stacked in ((_GATE_UP, 2 * width, 2), (_DOWN, hidden_size, 1)):
            parts = _local_parts(layer, prefix)
            staging = Staging(self.site.name, prefix, self.scheme, columns[prefix], parts, self.strict)
            staging.create(layer, [num_experts, rows], stacked, params_dtype, MethodType(_load, layer))
            self.stagings[prefix] = staging
        set_input_quant_key(layer, self.key)
        if self.uses_meta_device:
            initialize_online_processing(layer)

    def process_weights_after_loading(self, layer: RoutedExperts) -> None:
        if hasattr(layer, "w13_values"):  # vLLM calls this twice for a layer that is quantized on load
            return
        gate_up_scales = self._prepare_matrix(layer, _GATE_UP)
        down_scales = self._prepare_matrix(layer, _DOWN)
        if gate_up_scales is not None and down_scales is not None:
            # A token is quantized once for all its experts; the widest range clips for none of them.
            set_parameter(layer, "w13_input_scale", gate_up_scales.amax().reshape(1))
            set_parameter(layer, "w2_expert_input_scales", down_scales.flatten())
        self.moe_quant_config = config = self.get_fused_moe_quant_config(layer)
        tables = expert_routing_tables(layer)
        dispatch = maybe_make_prepare_finalize(self.moe, config, tables, allow_new_interface=True)
        self.moe_kernel = mk.FusedMoEKernel(dispatch, W4A8Experts(self, layer))

    def _prepare_matrix(self, layer: RoutedExperts, prefix: str) -> Tensor | None:
        loaded = self.stagings[prefix].take(layer)
        assert isinstance(loaded.weight, Int4Weight)
        self.prepare(layer, prefix, loaded.weight, gated=prefix == _GATE_UP)
        return loaded.input_scales

    def get_fused_moe_quant_config(self, layer: RoutedExperts) -> FusedMoEQuantConfig:
        """Tokens reach the experts unquantized, so vLLM's dispatch needs no types or scales of ours."""
        return FusedMoEQuantConfig.make(weight_dtype="int4")

    def apply(
        self,
        layer: RoutedExperts,
        x: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        shared_experts: Any,
        shared_experts_input: Tensor | None,
    ) -> Tensor:
        return self.moe_kernel.apply(
            x,
            layer.w13_values,
            layer.w2_values,
            topk_weights,
            topk_ids,
            activation=layer.activation,
            global_num_experts=layer.global_num_experts,
            expert_map=layer.expert_map,
            apply_router_weight_on_input=False,
            shared_experts=shared_experts,
            shared_experts_input=shared_experts_input,
        )


class W4A8Experts(ModularExperts):
    """The step between vLLM's dispatch and its combine."""

    def __init__(self, method: W4A8MoEMethod, layer: RoutedExperts) -> None:
        super().__init__(method.moe, method.moe_quant_config)
        self.method, self.layer = method, layer

    @staticmethod
    def activation_format() -> mk.FusedMoEActivationFormat:
        return mk.FusedMoEActivationFormat.Standard

    @property
    def expects_unquantized_inputs(self) -> bool:
        """The dispatch then leaves the input alone, and its quantized twin with it."""
        return True

    def finalize_weight_and_reduce_impl(self) -> mk.TopKWeightAndReduce:
        return TopKWeightAndReduceNoOP()

    def moe_problem_size(self, a1: Tensor, w1: Tensor, w2: Tensor, topk_ids: Tensor) -> tuple[int, ...]:
        form = self.method.formats[_GATE_UP]
        return form.experts, len(a1), form.rows, form.columns, topk_ids.shape[1]

    def workspace_shapes(
        self, M: int, N: int, K: int, topk: int, *unused: Any
    ) -> tuple[tuple[int, ...], ...]:
        """The scratch goes in the second workspace, because the first may hold the output."""
        dtype = self.moe_config.in_dtype
        scratch = ops.moe_scratch_bytes(M, topk, *self._weights(), dtype)
        return (0,), (ceil_div(scratch, dtype.itemsize),), (M, K)

    def apply(
        self,
        output: Tensor,
        hidden_states: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        expert_map: Tensor | None,
        workspace2: Tensor,
        **unused: Any,
    ) -> None:
        q, scale = self._quantized(hidden_states)
        down_scales = self.layer.w2_expert_input_scales if self.method.scheme.static_input else None
        scratch = workspace2.view(torch.uint8) if workspace2.numel() else None
        ops.moe(q, scale, *self._weights(), topk_ids, topk_weights, output, expert_map, down_scales, scratch)

    def _weights(self) -> tuple[KernelWeight, KernelWeight]:
        layer, formats = self.layer, self.method.formats
        return kernel_weight(layer, _GATE_UP, formats[_GATE_UP]), kernel_weight(layer, _DOWN, formats[_DOWN])

    def _quantized(self, x: Tensor) -> tuple[Tensor, Tensor]:
        method = self.method
        method.calls += 1
        if (twin := attached(x)) is not None:
            method.hand_overs += 1
            return twin.data, twin.scale
        if method.expects_hand_over:
            logger.warning_once(
                f"{NAME}: tokens were moved between the norm and the experts, as data and sequence parallelism "
                'do, so the experts quantize them again. Results are the same; "hoist": false saves the repeat.'
            )
        static_scale = self.layer.w13_input_scale if method.scheme.static_input else None
        return ops.quantize(x, method.scheme.activation_dtype, static_scale, method.reference)


def _unsupported(layer: RoutedExperts) -> str | None:
    moe = layer.moe_config
    features = {
        f"the expert activation {moe.activation.value!r}, only gated SiLU": moe.activation
        != MoEActivation.SILU,
        "a clamped expert activation (swiglu_limit)": moe.swiglu_limit is not None,
        "swiglu_alpha": moe.swiglu_alpha not in (None, 1.0),
        "swiglu_beta": moe.swiglu_beta not in (None, 0.0),
        "expert bias": moe.has_bias,
        "the router weight on the experts' input": layer.apply_router_weight_on_input,
        "shared experts fused into the routed ones": layer.expert_map_manager.num_fused_shared_experts > 0,
        "LoRA in a model with quantized experts": moe.is_lora_enabled,
        f"--moe-backend {moe.moe_backend}: it brings its own kernels": moe.moe_backend != "auto",
        f"--all2all-backend {moe.moe_parallel_config.all2all_backend}": (
            moe.activation_format != mk.FusedMoEActivationFormat.Standard
        ),
    }
    return next((feature for feature, present in features.items() if present), None)


def _local_parts(layer: RoutedExperts, prefix: str) -> dict[tuple[int, str], str]:
    """The checkpoint's projections that go into one matrix on this rank, by expert and shard id."""
    leaves = {"w1": layer.ckpt_gate_proj_name, "w3": layer.ckpt_up_proj_name, "w2": layer.ckpt_down_proj_name}
    return {
        (expert, shard): f"{layer.layer_name}.{expert}.{leaves[shard]}"
        for expert in range(layer.global_num_experts)
        if layer.expert_map_manager.is_local_expert(expert)
        for shard, (matrix, _) in _SHARDS.items()
        if matrix == prefix
    }


def _load(
    layer: RoutedExperts,
    param: Any,
    loaded_weight: Tensor,
    weight_name: str,
    shard_id: str,
    expert_id: int,
    return_success: bool = False,
) -> bool:
    """The weight loader, for one projection of one expert. vLLM's own can only cut tensors evenly."""
    local = layer.expert_map_manager.map_global_to_local(expert_id)
    if local == -1:
        return False
    moe, stored = layer.moe_config, param.stored
    prefix, place = _SHARDS[shard_id]
    rows = moe.intermediate_size if prefix == _GATE_UP else moe.hidden_dim
    tensor = layer.quant_method.stagings[prefix].receive(stored, loaded_weight, rows, [(expert_id, shard_id)])
    if stored.role is Role.INPUT_SCALE:
        param.data[local, place].copy_(tensor[0])
    elif stored.role is not Role.CHECK:
        target = param.data[local]
        if prefix == _GATE_UP:
            target, tensor = target.chunk(2)[place], tensor.chunk(moe.tp_size)[moe.tp_rank]
        target.copy_(tensor)
    return True


_load.supports_moe_loading = True  # type: ignore[attr-defined]
