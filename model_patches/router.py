"""Lets a hoisted norm compute the router's logits, which saves a few tokens a launch.

vLLM still calls the router. That returns the norm's logits if its input carries them, or else multiplies.
"""

from types import MethodType
from typing import Any

from torch import Tensor
from vllm import envs
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
from vllm.model_executor.layers.linear import UnquantizedLinearMethod

from ..layers.quant_activation import attached


def hoist_router(runner: Any) -> None:
    """Only a router that the runner calls, and that is a plain product in the model's type, is taken over.

    Batch-invariant mode needs one order of summing for every batch. Sequence parallelism routes only a share.
    """
    gate, config = runner.gate, runner.moe_config
    if type(gate) is not GateLinear or envs.VLLM_BATCH_INVARIANT or config.is_sequence_parallel:
        return
    if type(gate.quant_method) is not UnquantizedLinearMethod or gate.bias is not None:
        return
    # vLLM has a kernel tuned for this shape and card, or joins the router with another gate.
    if getattr(gate, "use_skinny_gemm", False) or runner.shared_expert_gate is not None:
        return
    if gate.weight.numel() and {gate.weight.dtype, gate.out_dtype or config.in_dtype} == {config.in_dtype}:
        runner.w4a8_hoists_router = True
        vars(gate)["forward"] = MethodType(_forward, gate)


def hoisted_router(consumer: Any) -> Tensor | None:
    """The weight of a MoE runner's router, if the norm is to apply it."""
    return consumer.gate.weight if getattr(consumer, "w4a8_hoists_router", False) else None


def _forward(gate: GateLinear, x: Tensor) -> Any:
    logits = getattr(attached(x), "router_logits", None)
    if logits is None:
        return GateLinear.forward(gate, x)
    logits = logits.flatten(0, -2)
    return (logits, None) if gate.return_bias else logits
