"""Moves the sum of the shared and the routed experts into the MoE op, so that our kernels can compute both.

The op chooses by each step's size, and rounds alike. A few tokens' shared expert is in the decode kernels.
Up to vLLM's threshold it has a second stream. Beyond, it runs first and the routed experts' sum adds it.
"""

from enum import Enum
from typing import Any

import torch
from torch import Tensor, nn
from vllm import envs
from vllm.config import VllmConfig
from vllm.model_executor.layers.fused_moe import MoERunner
from vllm.model_executor.layers.fused_moe.config import RoutedScaleMode
from vllm.utils.torch_utils import LayerNameType

from ..compat.internals import (
    find_moe_runner,
    leave_summed_output_unscaled,
    replace_moe_op,
    run_moe,
    run_routed_experts,
    shared_expert_of,
)
from ..kernels import ops, reference
from ..layers.moe import W4A8MoEMethod
from ..layers.moe_shared import FusedShared
from ..layers.shared_mlp import SharedMLP
from ..loading.experts import DOWN, GATE_UP
from ..loading.moe_support import first_present, moves_tokens
from ..options import Options
from .moe_ops import register_moe_op


class Apart(Enum):
    """Why a shared expert always has launches of its own. The values are for the summary."""

    OFF = "switched off"
    LORA = "LoRA"
    INVARIANT = "batch-invariant mode"
    DISPATCH = "tokens move between ranks"
    RUNNER = "the model has its own way to join the experts"
    NO_KERNEL = "no decode kernel takes this layer"
    STRUCTURE = "not a plain SwiGLU"
    WEIGHTS = "neither unquantized nor 8 bits wide like the experts' inputs"


def fuse_shared_experts(model: nn.Module, config: VllmConfig, options: Options, device: torch.device) -> None:
    """Before the hoist, which builds on the op. `shared_experts_of` gives the outcome."""
    for runner in model.modules():
        if isinstance(runner, MoERunner) and runner.shared_experts and "w4a8_apart" not in vars(runner):
            vars(runner)["w4a8_apart"] = _obstacle(runner, config, options) or _fuse(runner, device)


def shared_experts_of(model: nn.Module) -> list[Apart | None]:
    """For each layer whose runner has one, the reason if it is not fused."""
    return [vars(runner)["w4a8_apart"] for runner in model.modules() if "w4a8_apart" in vars(runner)]


def _obstacle(runner: Any, config: VllmConfig, options: Options) -> Apart | None:
    method, moe = runner.routed_experts.quant_method, runner.moe_config
    transforms = runner.routed_input_transform, runner.routed_output_transform
    guards = runner.routed_scale_mode is RoutedScaleMode.OUTPUT_FP16_GUARD and moe.in_dtype == torch.float16
    obstacles = {
        Apart.OFF: options.hoist is False,
        Apart.LORA: config.lora_config,
        Apart.INVARIANT: envs.VLLM_BATCH_INVARIANT,
        Apart.DISPATCH: moves_tokens(moe) or config.parallel_config.use_ubatching,
        Apart.RUNNER: type(runner) is not MoERunner
        or transforms != (None, None)
        or (guards and runner.routed_scaling_factor != 1),
        Apart.NO_KERNEL: not isinstance(method, W4A8MoEMethod)
        or method.wide
        or method.maps_inputs
        or not method.fused,
    }
    return first_present(obstacles)


def _fuse(runner: Any, device: torch.device) -> Apart | None:
    layer, moe = runner.routed_experts, runner.moe_config
    method = layer.quant_method
    if (mlp := SharedMLP.of(shared_expert_of(runner), moe.hidden_dim, moe.in_dtype)) is None:
        return Apart.STRUCTURE
    if (form := mlp.format(moe.in_dtype, method.scheme.activation)) is None:
        return Apart.WEIGHTS
    formats = method.formats[GATE_UP], method.formats[DOWN]
    if not (tokens := ops.shared_tokens(layer.top_k, layer.global_num_experts, formats, form, device)):
        return Apart.NO_KERNEL
    method.shared = FusedShared(mlp, float(runner.routed_scaling_factor), tokens)
    if form.bits == 8:  # torch.compile would drop a rounding, and a token's bits would depend on its batch
        act = mlp.activation
        vars(act)["forward"] = act.forward_cuda if device.type == "cuda" else act.forward_native
    replace_moe_op(runner, _enter)
    leave_summed_output_unscaled(runner)
    return None


def _enter(
    x: Tensor,
    router_logits: Tensor,
    shared_input: Tensor,
    input_ids: Tensor | None,
    layer_name: Any,
    unpadded_width: int,
) -> Tensor:
    return _moe_summed_op(x, router_logits, shared_input, input_ids, layer_name)


def run_summed(
    runner: Any, x: Tensor, router_logits: Tensor, shared_input: Tensor, input_ids: Tensor | None
) -> Tensor:
    """The shared expert's output plus the routed experts', scaled as the runner would have."""
    fused, tokens = runner.routed_experts.quant_method.shared, x.shape[0]
    if 0 < tokens <= fused.tokens and x.is_contiguous() and x.is_set_to(shared_input):
        fused.pending = fused.mlp
    elif tokens > envs.VLLM_SHARED_EXPERTS_STREAM_TOKEN_THRESHOLD:
        fused.pending = fused.mlp.output(shared_input, fused.routed_scale)
    else:
        shared, routed = run_moe(runner, x, router_logits, shared_input, input_ids)
        if x.is_cuda:  # where this one launch rounds as the reference does
            return torch.add(shared, routed, alpha=fused.routed_scale)
        return reference.add_shared(routed, shared, fused.routed_scale)
    try:
        total = run_routed_experts(runner, x, router_logits, input_ids)
        assert fused.pending is None, "the experts' call has left the shared expert out"
    finally:
        fused.pending = None
    return total


def _moe_summed(
    x: Tensor,
    router_logits: Tensor,
    shared_input: Tensor,
    input_ids: Tensor | None,
    layer_name: LayerNameType,
) -> Tensor:
    return run_summed(find_moe_runner(layer_name), x, router_logits, shared_input, input_ids)


_moe_summed_op = register_moe_op("moe_summed", _moe_summed, lambda x, *rest: torch.empty_like(x))
