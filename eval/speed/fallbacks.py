"""Lets an engine start without the optional packages that vLLM would use for its model."""

from importlib.util import find_spec
from typing import Any

from .shapes import GLM, Model


def fall_back(model: Model, arguments: dict[str, Any]) -> list[str]:
    """Changes vLLM and the engine's `arguments`, alike for every back end. Returns a line for each change."""
    changes = []
    if model.family == GLM and not find_spec("cutlass"):
        from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear

        never = property(lambda _: False, lambda *_: None)
        for switch in "allow_bf16x3_router_gemm", "allow_ll_fp32w_gemm":
            setattr(GateLinear, switch, never)
        changes.append("without the CuTe DSL, vLLM's float32 router runs on PyTorch's product")
    if model.linear_heads and not find_spec("flashinfer"):
        from vllm.triton_utils import force_first_config

        force_first_config.install()  # tuning these kernels would take minutes
        arguments.setdefault("additional_config", {})["gdn_prefill_backend"] = "triton"
        changes.append("without FlashInfer, linear attention runs on untuned Triton kernels")
    return changes
