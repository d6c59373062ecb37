"""What one supported release of vLLM has and the other lacks."""

from typing import Any

from torch import nn
from vllm.config import ParallelConfig
from vllm.model_executor.kernels import linear
from vllm.model_executor.layers.fused_moe import RoutedExperts

# The base class of the kernels for linears in block FP8, which vLLM 0.36 renamed.
BlockFp8Kernel: Any = vars(linear).get("Fp8BlockLinearKernel") or vars(linear)["Fp8BlockScaledMMLinearKernel"]


def lora_infix(model: nn.Module) -> str:
    """Once LoRA has wrapped the experts, vLLM 0.35 takes their tensors only by PEFT's names."""
    experts = (layer for layer in model.modules() if isinstance(layer, RoutedExperts))
    return next((getattr(layer, "lora_base_layer_prefix", "") for layer in experts), "")


def starts_from_a_placement(parallel: ParallelConfig) -> bool:
    """From vLLM 0.36, load balancing can start with the experts elsewhere than in their order."""
    return getattr(parallel.eplb_config, "initial_placement", None) is not None
