"""Routed experts with 16-bit activations: their weights are dequantized once, for vLLM's own experts."""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe import modular_kernel as mk
from vllm.model_executor.layers.fused_moe.config import FusedMoEQuantConfig, biased_moe_quant_config

from ..kernels.weights import ByteWeight
from ..loading.shard import Loaded
from .target import Target


def dequantized(loaded: Loaded, columns: int, dtype: torch.dtype) -> Tensor:
    """The floats [E, N, columns], for an input that is neither reordered nor scaled."""
    weight, perm, factors = loaded.weight, loaded.inputs.perm, loaded.inputs.pre_quant_scale
    assert not isinstance(weight, ByteWeight)
    floats = weight.codes.new_empty((len(weight.codes), weight.rows, columns), dtype=dtype)
    for expert, out in enumerate(floats):
        matrix = weight[expert].dequantize()
        if factors is not None:
            matrix *= factors[expert % len(factors)]
        if perm is not None:
            order = perm[expert % len(perm)]
            matrix = matrix.new_zeros(out.shape).index_add_(1, order.clamp(min=0), matrix * (order >= 0))
        out.copy_(matrix)
    return floats


def wide_config(layer: Any) -> FusedMoEQuantConfig:
    moe = layer.moe_config
    return biased_moe_quant_config(
        layer.gate_up_bias, layer.down_bias, moe.swiglu_alpha, moe.swiglu_beta, moe.swiglu_limit
    )


def wide_experts(layer: Any, config: FusedMoEQuantConfig, target: Target) -> mk.FusedMoEExpertsModular:
    """These take the weights as a checkpoint has them, with any activation, bias and adapter."""
    from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUUnquantizedExperts
    from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts

    experts = (CPUUnquantizedExperts if target.capability is None else TritonExperts)(
        layer.moe_config, config
    )
    experts.process_weights_after_loading(layer)
    return experts
