"""One op for a MoE layer and the norm of its output, so that the experts' sum can compute the norm too.

Only `norm_pass.py` calls for it, where a compiled graph shows that nothing else reads that output.
"""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe import MoERunner, RoutedExperts
from vllm.utils.torch_utils import LayerNameType

from ..compat.internals import find_moe_runner
from ..errors import NAME
from ..kernels import ops
from ..layers.moe_norm import NextNorm
from ..loading.moe_support import moves_tokens
from .bypass import run_handed_over
from .moe_ops import register_moe_op


def expect_next_norm(runner: Any) -> None:
    """Let the experts take a norm, if within the op no code of vLLM's or the model's touches their output."""
    layer = runner.routed_experts
    stock = type(runner) is MoERunner and type(layer).forward_monolithic is RoutedExperts.forward_monolithic
    if stock and layer.quant_method.is_monolithic and not moves_tokens(runner.moe_config):
        layer.quant_method.next_norm = NextNorm()


def _moe_and_norm(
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
    reference: bool,
    residual: Tensor,
    weight: Tensor,
    eps: float,
    zero_centered: bool,
    dtype: torch.dtype | None,
    static_scale: Tensor | None,
    keep_normed: bool,
    pre_quant_scale: Tensor | None,
    group_size: int | None,
) -> list[Tensor]:
    """`moe_forward` with one output, and then a norm's op, with the arguments of `ops.new_norm`."""
    runner = find_moe_runner(layer_name)
    method = runner.routed_experts.quant_method
    given = runner, x, router_logits, shared_input, input_ids, summed, normed, q, scale, logits
    norm, outputs = ops.new_norm(
        x, residual, weight, eps, zero_centered, dtype, static_scale, keep_normed, pre_quant_scale, group_size
    )
    if (fused := method.next_norm) is None or reference != method.reference or not residual.is_contiguous():
        (out,), unwritten = run_handed_over(*given), None
    else:
        fused.pending = norm
        try:
            (out,), unwritten = run_handed_over(*given), fused.unwritten
        finally:
            fused.pending = fused.unwritten = None
    if unwritten is None:
        ops.run_norm(out, norm, reference)
    elif out is not unwritten:
        raise RuntimeError(
            f"{NAME}: {method.info.name} replaced the experts' output, which the next norm has already read. "
            'Serve it with "hoist": false.'
        )
    return outputs


def _moe_and_norm_fake(x: Tensor, *rest: Any) -> list[Tensor]:
    """The norm's arguments start with the residual."""
    return ops.new_norm(x, *rest[-9:])[1]


register_moe_op("moe_and_norm", _moe_and_norm, _moe_and_norm_fake)
