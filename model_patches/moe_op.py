"""Carries a QuantizedActivation from a norm, past the MoE block's own code, into vLLM's opaque MoE op."""

from types import MethodType
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe import MoERunner
from vllm.utils.torch_utils import LayerNameType, direct_register_custom_op

from ..activations import NormedActivation, attach
from ..moe import W4A8MoEMethod
from ..vllm_internals import find_moe_runner, moe_op, replace_moe_op, run_moe
from .router import hoist_router


def can_bypass(runner: MoERunner) -> bool:
    """Whether the runner gives its input, as it is, to the op that we replace, and so to our experts."""
    return (
        type(runner).forward is MoERunner.forward
        and runner.routed_input_transform is None
        and isinstance(runner.routed_experts.quant_method, W4A8MoEMethod)
    )


class Bypass:
    """The norm leaves its output in `pending`, and the runner takes it out.

    Dynamo follows the write and the read while it traces, so in a compiled graph they are ordinary edges.
    """

    def __init__(self, runner: Any) -> None:
        self.pending: NormedActivation | None = None
        self.stock_op = moe_op(runner)
        runner.w4a8_bypass = self
        runner.routed_experts.quant_method.expects_hand_over = True
        replace_moe_op(runner, MethodType(_enter, runner))
        hoist_router(runner)


def _enter(
    runner: Any,
    x: Tensor,
    router_logits: Tensor,
    shared_input: Tensor | None,
    input_ids: Tensor | None,
    layer_name: Any,
    unpadded_width: int,
) -> Any:
    bypass = runner.w4a8_bypass
    normed, bypass.pending = bypass.pending, None
    if normed is None:
        return bypass.stock_op(x, router_logits, shared_input, input_ids, layer_name, unpadded_width)
    from_norm = normed.unquantized, normed.data, normed.scale, normed.router_logits
    outputs = torch.ops.w4a8.moe_forward(x, router_logits, shared_input, input_ids, *from_norm, layer_name)
    return outputs[0] if shared_input is None else (outputs[0], outputs[1])


def _moe_forward(
    x: Tensor,
    router_logits: Tensor,
    shared_input: Tensor | None,
    input_ids: Tensor | None,
    normed: Tensor,
    q: Tensor,
    scale: Tensor,
    logits: Tensor | None,
    layer_name: LayerNameType,
) -> list[Tensor]:
    """vLLM's MoE op, with (q, scale, logits) attached to each input that is still the norm's output."""
    runner = find_moe_runner(layer_name)
    method = runner.routed_experts.quant_method
    twin: Any = NormedActivation(q, scale, normed.dtype, normed.shape, method.key, None, logits)
    if normed.ndim > 2:
        twin = twin.flatten()

    def with_twin(rows: Tensor) -> Tensor:
        same = rows.data_ptr() == normed.data_ptr() and rows.shape == twin.orig_shape and rows.is_contiguous()
        return attach(rows, twin) if same else rows

    if shared_input is not None and not method.maps_inputs:  # a pre-quant scale is the routed experts' own
        shared_input = with_twin(shared_input)
    outputs = run_moe(runner, with_twin(x), router_logits, shared_input, input_ids)
    return list(outputs) if isinstance(outputs, tuple) else [outputs]


def _moe_forward_fake(
    x: Tensor, router_logits: Tensor, shared_input: Tensor | None, *rest: Any
) -> list[Tensor]:
    return [torch.empty_like(rows) for rows in (shared_input, x) if rows is not None]


_LIBRARY = torch.library.Library("w4a8", "FRAGMENT")
direct_register_custom_op(
    "moe_forward",
    _moe_forward,
    fake_impl=_moe_forward_fake,
    target_lib=_LIBRARY,
    tags=(torch.Tag.needs_exact_strides,),
)
