"""A MoE layer on the GPU: sort, gate/up GEMM, quantize, down GEMM, sum.

No step waits for the host, and with PDL each starts while the one before is ending. A few tokens take the
back end's decode kernels instead, if it has any.
"""

from dataclasses import replace

import torch
from torch import Tensor

from .. import backends
from ..backends.base import DecodeKernels
from ..gemm import dispatch
from ..gemm.problem import Gemm
from ..norm import Norm
from ..runtime import launch_cache
from ..runtime.device import card
from ..triton import moe_combine_norm
from ..triton.moe_activation import run_epilogue
from ..triton.moe_combine import combine
from ..triton.moe_gather import gather
from ..triton.norm_quant import quantize_rows
from ..tuning import plans
from ..tuning.plans import Plan
from ..utils import ceil_div
from ..weights import LayerFormats
from . import scratch
from .problem import MoECall
from .routing import SortedTokens, TopK
from .scratch import Buffers
from .shared import SharedFormat, fusing_is_faster

_warm: set[tuple[object, ...]] = set()


def run(call: MoECall, plan: Plan | None = None) -> None:
    """Launch a call that `ops.moe` has checked. With a `plan`, a batch of any size runs in its tiles."""
    (tokens, top_k), layer, device = call.routing.shape, call.formats, call.x.device
    if not call.x.is_contiguous():
        call = replace(call, x=call.x.contiguous())
    needed, memory = scratch.total_bytes(tokens * top_k, layer, call.out.dtype, call.gathers), call.scratch
    if memory is None:
        memory = launch_cache.temporary(call.x, (needed,), torch.uint8)
    elif memory.numel() < needed:
        raise ValueError(f"{tokens} tokens need {needed} bytes of scratch, not {memory.numel()}")
    decode = None if plan else _decode_kernels_for(call)
    if call.norm is not None and not fuses_norm(call, plan):
        raise ValueError(f"the sum of these {tokens} tokens cannot take a norm")
    if call.shared is not None and not (
        decode and decode.takes(tokens, top_k, layer, device, call.shared.format)
    ):
        raise ValueError(f"only the decode kernels take a shared expert, and not for these {tokens} tokens")
    if decode is not None:
        few = _is_for_decode(decode, call)
        static = call.input_scale is not None, call.down_input_scale is not None
        alone = replace(call, shared=None) if call.shared else call
        key = (layer, device, call.x.dtype, call.out.dtype, decode.variant(alone), static)
        if key not in _warm:  # neither path may compile later
            _warm.add(key)
            decode.load(alone)
            if few:
                _run_tiled(replace(alone, out=torch.empty_like(call.out)), memory, None)
        if few:
            (hidden,) = scratch.cut(memory, ((tokens * top_k, layer[1].k), call.out.dtype))
            return decode.run(_quantized_for_shared(call), hidden)
    _run_tiled(call, memory, plan)


def _decode_kernels(top_k: int, layer: LayerFormats, device: torch.device) -> DecodeKernels | None:
    decode = backends.on_gpu(layer[0]).decode
    return (
        decode
        if decode and layer[0].backend == layer[1].backend and decode.takes(1, top_k, layer, device)
        else None
    )


def _decode_kernels_for(call: MoECall) -> DecodeKernels | None:
    if call.input_map or call.epilogue:
        return None
    return _decode_kernels(call.routing.shape[1], call.formats, call.x.device)


def _is_for_decode(decode: DecodeKernels, call: MoECall) -> bool:
    if call.shared is not None:
        return True
    if call.spare_sms or call.shared_output is not None:  # they share their work out over the whole chip
        return False
    routed = call.down.format.experts if call.expert_map is None else len(call.expert_map)
    return _decodes(decode, *call.routing.shape, routed, call.formats, call.x.device)


def _decodes(
    decode: DecodeKernels, tokens: int, top_k: int, routed: int, layer: LayerFormats, device: torch.device
) -> bool:
    return decode.is_faster(tokens, top_k, routed, layer, device) and decode.takes(
        tokens, top_k, layer, device
    )


def fuses_shared(
    tokens: int, top_k: int, routed: int, layer: LayerFormats, shared: SharedFormat, device: torch.device
) -> bool:
    """Whether the decode kernels would run, can take the shared expert too, and gain by it."""
    decode = _decode_kernels(top_k, layer, device)
    return (
        decode is not None
        and _decodes(decode, tokens, top_k, routed, layer, device)
        and decode.takes(tokens, top_k, layer, device, shared)
        and fusing_is_faster(tokens, layer[1].n, shared, card(device))
    )


def fuses_norm(call: MoECall, plan: Plan | None = None) -> bool:
    """Whether the tiled path sums whole rows in one launch, and that can take a norm."""
    (tokens, top_k), down = call.routing.shape, call.down.format
    decode = None if plan else _decode_kernels_for(call)
    return (
        tokens > 0
        and not (decode and _is_for_decode(decode, call))
        and not (call.epilogue and call.epilogue.adapter)
        and backends.on_gpu(down).down_pass_n(tokens * top_k, down) >= down.n
        and moe_combine_norm.takes(top_k, down.n, call.out.dtype)
    )


def load_norm(call: MoECall, norm: Norm) -> None:
    """Load the sum with this norm, if a call of any size could take it. Only the tensors' types count."""
    top_k, out = call.routing.shape[1], call.out
    if moe_combine_norm.takes(top_k, out.shape[1], out.dtype):
        positions, weights = (out.new_empty(1, dtype=dtype) for dtype in (torch.int32, torch.float32))
        moe_combine_norm.combine_and_norm(
            out, positions, top_k, norm, row_weights=weights if call.weighs_terms else None, load_only=True
        )


def _quantized_for_shared(call: MoECall) -> MoECall:
    """An 8-bit shared expert has every thread block read all tokens, so they are quantized once, before."""
    if call.shared is None or call.shared.format.bits == 16 or call.x_scale is not None:
        return call
    q = launch_cache.temporary(call.x, call.x.shape, call.shared.down.dtype)
    scales = launch_cache.temporary(call.x, (len(q),), torch.float32)
    quantize_rows(call.x, q=q, scales=scales)
    return replace(call, x=q, x_scale=scales, shared=replace(call.shared, unquantized=call.x))


def _run_tiled(call: MoECall, memory: Tensor, plan: Plan | None) -> None:
    (tokens, top_k), (gate_up, down), dtype = call.routing.shape, call.formats, call.out.dtype
    slots = tokens * top_k
    local_slots = slots if call.expert_map is None else ceil_div(slots * down.experts, len(call.expert_map))
    plan = plan or plans.choose(local_slots, call.formats, call.x.device)
    parts = scratch.layout(slots, plan.tile_m, call.formats, dtype, call.gathers)
    buffers = Buffers(*scratch.cut(memory, *parts))
    sorted_tokens = SortedTokens(
        experts=down.experts,
        tile_m=plan.tile_m,
        tiles=buffers.tiles,
        positions=buffers.positions,
        sources=buffers.sources,
        row_weights=buffers.row_weights,
        top_k=TopK(buffers.ids, buffers.weights),
        block_counts=buffers.block_counts,
    )
    out_scales = call.down_input_scale if call.epilogue is None else None  # an epilogue's kernel applies them
    backends.on_gpu(gate_up).sort(call.routing, sorted_tokens, call.expert_map, out_scales)

    x, x_scale = _quantized_input(call, sorted_tokens, buffers)
    width = down.k if call.epilogue is None else gate_up.n
    hidden = buffers.wide[: slots * width].view(slots, width) if out_scales is None else buffers.hidden_q
    first = Gemm(
        x=x,
        row_scales=x_scale,
        weight=call.gate_up,
        out=hidden,
        model_dtype=dtype,
        tile_m=plan.tile_m,
        tiles=buffers.tiles,
        claims=buffers.tiles[0, 2],
        next_weight=call.down,
        sources=None if call.gathers else buffers.sources,
        bias=None if call.epilogue else call.gate_up_bias,
        activation=None if call.epilogue else call.activation,
        out_scales=out_scales,
        spare_sms=call.spare_sms,
    )
    dispatch.run(first, plan, 0)

    adapter_input = None
    if call.epilogue is not None:
        adapter_input = run_epilogue(
            hidden, call, sorted_tokens, q=buffers.hidden_q, scales=buffers.row_scales
        )
    elif out_scales is None:
        quantize_rows(
            hidden,
            q=buffers.hidden_q,
            scales=buffers.row_scales,
            row_weights=None if call.weighs_terms else buffers.row_weights,
            used_rows=buffers.tiles[0, 1],
        )
    _down_and_sum(
        call, plan, buffers, buffers.row_scales if out_scales is None else buffers.row_weights, adapter_input
    )


def _quantized_input(
    call: MoECall, sorted_tokens: SortedTokens, buffers: Buffers[Tensor]
) -> tuple[Tensor, Tensor]:
    """The sort must be the last kernel launched: plain quantizing runs at the same time."""
    x, input_map, static_scale = call.x, call.input_map, call.input_scale
    if input_map is not None and input_map.gathers:
        q, scales = buffers.gathered, buffers.row_scales
        gather(x, input_map, static_scale=static_scale, q=q, scales=scales, sorted_tokens=sorted_tokens)
        return q, scales
    if call.x_scale is not None:
        return x, call.x_scale
    q = launch_cache.temporary(x, x.shape, call.gate_up.format.activation.element.dtype)
    scales = launch_cache.temporary(x, (x.shape[0],), torch.float32) if static_scale is None else static_scale
    quantize_rows(
        x,
        q=q,
        scales=scales,
        static_scale=static_scale,
        pre_quant_scale=None if input_map is None else input_map.pre_quant_scale,
        independent=True,
    )
    return q, scales


def _down_and_sum(
    call: MoECall, plan: Plan, buffers: Buffers[Tensor], row_scales: Tensor, adapter_input: Tensor | None
) -> None:
    """In one pass over N, or in several whose terms each stay in L2."""
    down, bias, slots = call.down.format, call.down_bias, buffers.hidden_q.shape[0]
    adapter = call.epilogue.adapter if call.epilogue else None
    step = backends.on_gpu(down).down_pass_n(slots, down) if adapter is None else down.n
    row_weights = buffers.row_weights if call.weighs_terms else None
    for first_n in range(0, down.n, step):
        out = call.out[:, first_n : first_n + step]
        terms = buffers.wide[: slots * out.shape[1]].view(slots, -1)
        second = Gemm(
            x=buffers.hidden_q,
            row_scales=row_scales,
            weight=call.down,
            out=terms,
            model_dtype=out.dtype,
            tile_m=plan.tile_m,
            tiles=buffers.tiles,
            claims=buffers.tiles[0, 3],
            bias=None if bias is None else bias[:, first_n:],
            spare_sms=call.spare_sms,
            first_n=first_n,
        )
        dispatch.run(second, plan, 1)
        if call.norm is not None:  # there is only this pass
            return moe_combine_norm.combine_and_norm(
                terms,
                buffers.positions,
                call.routing.shape[1],
                call.norm,
                row_weights=row_weights,
                shared=call.shared_output,
            )
        combine(
            terms,
            buffers.positions,
            out,
            row_weights=row_weights,
            extra=None if adapter is None or adapter_input is None else adapter.down(adapter_input),
            shared=call.shared_output,
            first_column=first_n,
        )
