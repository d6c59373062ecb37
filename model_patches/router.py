"""Lets a hoisted norm compute the router's logits, which saves a few tokens a launch.

The MoE runner calls the router, inside its opaque op. That returns the norm's logits if its input carries
them, or else multiplies with vLLM's own kernels. Where a model's code calls it, the runner is made to.
"""

from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from vllm import envs
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
from vllm.model_executor.layers.linear import UnquantizedLinearMethod

from ..kernels import ops
from ..layers.quant_activation import attached


def hoist_router(runner: Any, models_own: nn.Module | None) -> None:
    """Take over the runner's router, or else the one that the model's code calls, if it is a plain product.

    Batch-invariant mode needs one order of summing for every batch. Sequence parallelism routes only a share.
    """
    gate: Any = runner.gate or models_own
    config = runner.moe_config
    plain = type(gate) is GateLinear
    if not plain or envs.VLLM_BATCH_INVARIANT or config.is_sequence_parallel:
        return
    if type(gate.quant_method) is not UnquantizedLinearMethod or gate.skip_bias_add:
        return
    if runner.shared_expert_gate is not None:  # the runner multiplies by a joined copy of the two
        return
    if gate.weight.shape[1:] != (config.hidden_dim,):  # the runner pads its input
        return
    if gate.weight.dtype not in (config.in_dtype, torch.float32):
        return
    vars(runner)["w4a8_router"] = gate  # not as a child, which would give its weight a second name
    if runner.gate is None:
        runner.gate = partial(gate, by_runner=True)
        vars(gate)["forward"] = MethodType(_deferred_forward, gate)
    else:
        vars(gate)["forward"] = MethodType(_forward, gate)


def hoisted_router(consumer: Any) -> GateLinear | None:
    """A MoE runner's router, if the norm is to apply it."""
    return getattr(consumer, "w4a8_router", None)


def product_dtype(gate: Any) -> torch.dtype:
    """What vLLM rounds the product to, before it converts that to the logits' type."""
    return torch.float32 if gate.allow_cublas_router_gemm else gate.weight.dtype


def _forward(gate: Any, x: Tensor) -> tuple[Tensor, None]:
    logits = getattr(attached(x), "router_logits", None)
    if logits is None or len(x) > ops.max_routed_tokens(gate.weight):
        output: Any = GateLinear.forward(gate, x)
        return output if gate.return_bias else (output, None)
    return logits.flatten(0, -2).to(gate.out_dtype or logits.dtype), None


def _deferred_forward(gate: GateLinear, x: Tensor, by_runner: bool = False) -> Any:
    """The model's code gets no logits. It only passes them to the runner, which replaces them."""
    if by_runner:
        return _forward(gate, x)
    nothing = x.new_empty(0)
    return (nothing, None) if gate.return_bias else nothing
