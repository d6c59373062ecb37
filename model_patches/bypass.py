"""Carries a QuantizedActivation from a norm, past a model's own code, to a linear or into the MoE op."""

from types import MethodType
from typing import Any, cast

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe import MoERunner
from vllm.utils.torch_utils import LayerNameType

from ..compat.internals import find_moe_runner, moe_op, replace_moe_op, run_moe
from ..layers.moe import W4A8MoEMethod
from ..layers.quant_activation import NormedActivation, attach
from .moe_ops import register_moe_op
from .shared_expert import run_summed


def can_bypass(runner: MoERunner) -> bool:
    """Whether the runner gives its input, as it is, to the op that we replace, and so to our experts."""
    return (
        type(runner).forward is MoERunner.forward
        and runner.routed_input_transform is None
        and isinstance(runner.routed_experts.quant_method, W4A8MoEMethod)
    )


class Bypass:
    """The norm leaves its output in `pending`, and the consumer takes it out.

    Dynamo follows the write and the read while it traces, so in a compiled graph they are ordinary edges.
    """

    def __init__(self, consumer: Any) -> None:
        self.pending: NormedActivation | None = None
        consumer.w4a8_bypass = self
        if isinstance(consumer, MoERunner):
            self.stock_op = moe_op(consumer)
            cast(Any, consumer.routed_experts.quant_method).expects_hand_over = True
            replace_moe_op(consumer, MethodType(_enter, consumer))
        else:
            consumer.forward = MethodType(_enter_linear, consumer)


def _enter_linear(linear: Any, x: Any) -> Any:
    normed, linear.w4a8_bypass.pending = linear.w4a8_bypass.pending, None
    return type(linear).forward(linear, normed if normed is not None and x is normed.unquantized else x)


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
    summed = runner.routed_experts.quant_method.shared is not None
    outputs = _moe_forward_op(x, router_logits, shared_input, input_ids, summed, *from_norm, layer_name)
    return outputs[0] if len(outputs) == 1 else (outputs[0], outputs[1])


def _moe_forward(
    x: Tensor,
    router_logits: Tensor,
    shared_input: Tensor | None,
    input_ids: Tensor | None,
    summed: bool,
    normed: Tensor,
    q: Tensor,
    scale: Tensor,
    logits: Tensor | None,
    layer_name: LayerNameType,
) -> list[Tensor]:
    runner = find_moe_runner(layer_name)
    return run_handed_over(
        runner, x, router_logits, shared_input, input_ids, summed, normed, q, scale, logits
    )


def run_handed_over(
    runner: Any,
    x: Tensor,
    router_logits: Tensor,
    shared_input: Tensor | None,
    input_ids: Tensor | None,
    summed: bool,
    normed: Tensor,
    q: Tensor,
    scale: Tensor,
    logits: Tensor | None,
) -> list[Tensor]:
    """vLLM's MoE op, with (q, scale, logits) attached to each input that is still the norm's output."""
    method = runner.routed_experts.quant_method
    quantized: Any = NormedActivation(q, scale, normed.dtype, normed.shape, method.key, None, logits)
    if normed.ndim > 2:
        quantized = quantized.flatten()

    def with_quantized(rows: Tensor) -> Tensor:
        same = (
            rows.data_ptr() == normed.data_ptr()
            and rows.shape == quantized.orig_shape
            and rows.is_contiguous()
        )
        return attach(rows, quantized) if same else rows

    if shared_input is not None and not method.maps_inputs:  # a pre-quant scale is the routed experts' own
        shared_input = with_quantized(shared_input)
    run: Any = run_summed if summed else run_moe
    outputs = run(runner, with_quantized(x), router_logits, shared_input, input_ids)
    return list(outputs) if isinstance(outputs, tuple) else [outputs]


def _moe_forward_fake(
    x: Tensor,
    router_logits: Tensor,
    shared_input: Tensor | None,
    input_ids: Tensor | None,
    summed: bool,
    *rest: Any,
) -> list[Tensor]:
    return [torch.empty_like(rows) for rows in (None if summed else shared_input, x) if rows is not None]


_moe_forward_op = register_moe_op("moe_forward", _moe_forward, _moe_forward_fake)
