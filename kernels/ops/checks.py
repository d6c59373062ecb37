"""Arguments that the kernels would misread are refused here, by their types and shapes alone."""

import torch
from torch import Tensor

from .. import backends
from ..moe import Epilogue, MoECall, RouterLogits, SharedExpert
from ..norm import Norm
from ..weights import InputMap, WeightFormat


def check_moe(call: MoECall) -> None:
    (gate_up, down), routing, epilogue, out = call.formats, call.routing, call.epilogue, call.out
    backend, tokens = backends.of(gate_up), call.x.shape[0]
    gated = call.activation.gated
    if (
        (gate_up.experts, gate_up.n, gate_up.gated)
        != (down.experts, down.k * (1 + gated), gated and not epilogue)
        or gate_up.activation.element != down.activation.element
        or backend.launches_kernels != backends.of(down).launches_kernels
    ):
        raise ValueError(f"these are not a gate/up weight and its down weight: {gate_up} and {down}")
    check_vectors(call.gate_up_bias, out.dtype, (down.experts,), gate_up.n, "gate/up bias")
    check_vectors(call.down_bias, out.dtype, (down.experts,), down.n, "down bias")
    if epilogue is not None:
        _check_epilogue(call, epilogue)
    elif call.down_bias is not None and call.down_input_scale is not None:
        raise ValueError("a down bias beside a static scale needs an epilogue")
    if routing.shape[0] != tokens or out.shape != (tokens, down.n) or out.stride(1) != 1:
        raise ValueError(
            f"{tokens} tokens do not fit a routing of shape {routing.shape} and an output of shape "
            f"{tuple(out.shape)} with strides {out.stride()}"
        )
    if isinstance(routing, RouterLogits) and not backend.fuses_top_k(
        gate_up, routing.logits.shape[1], routing.top_k
    ):
        raise ValueError(
            f"the {backend.name} kernels cannot choose {routing.top_k} of these experts themselves"
        )
    if call.down_input_scale is not None:
        check_scale(call.down_input_scale, gate_up.experts, "down projection's input")
    if call.x_scale is None:
        if call.x.dtype != out.dtype:
            raise ValueError(f"the experts take {out.dtype} rows of {gate_up.k}, not {call.x.dtype}")
        check_map(call.input_map or InputMap(), gate_up.experts, gate_up.k, call.x, call.input_scale)
    elif call.input_map:
        raise ValueError("an input map needs the unquantized input")
    else:
        check_input(call.x, gate_up)
        check_scale(call.x_scale, tokens, "activation")
    if call.shared is not None:
        _check_shared(call, call.shared)
    if (given := call.shared_output) is not None:
        if call.shared is not None:
            raise ValueError("a call takes a shared expert or its output, and not both")
        check_vectors(given.values, out.dtype, (tokens,), down.n, "shared expert's output")
        check_vectors(given.gates, out.dtype, (tokens,), 1, "shared expert's gates")
    if call.norm is not None:
        _check_next_norm(out, call.norm)


def _check_next_norm(out: Tensor, norm: Norm) -> None:
    if norm.residual is None or norm.weight is None or norm.total is None:
        raise ValueError("the norm after the experts needs a residual and a weight")
    check_rows(out, norm.residual, norm.weight, norm.static_scale, norm.pre_quant_scale)
    check_vectors(norm.residual, norm.residual.dtype, (len(out),), out.shape[1], "residual")


def _check_shared(call: MoECall, shared: SharedExpert) -> None:
    (tokens, hidden), model, (width, bits) = call.out.shape, call.out.dtype, shared.format
    dtype = call.gate_up.format.activation.element.dtype if bits == 8 else model
    check_vectors(shared.gate_up, dtype, (2 * width,), hidden, "shared expert's gate/up weight")
    check_vectors(shared.down, dtype, (hidden,), width, "shared expert's down weight")
    check_vectors(shared.gate, model, (1,), hidden, "shared expert's gate")
    check_vectors(shared.unquantized, model, (tokens,), hidden, "unquantized input")
    for scales, rows in (shared.gate_up_scales, 2 * width), (shared.down_scales, hidden):
        if (scales is None) == (bits == 8):
            raise ValueError("a shared expert has scales if its weights have 8 bits, and only then")
        check_vectors(scales, torch.float32, (rows,), 1, "shared expert's scales")
    if (shared.unquantized is None) != (call.x_scale is None):
        raise ValueError("a shared expert needs the unquantized input once: as x, or beside a quantized x")
    if call.input_map or call.x.shape[1] != hidden or (bits == 8 and call.input_scale is not None):
        raise ValueError("the shared expert cannot take the routed experts' input")
    read = shared.gate_up, shared.down, shared.gate, shared.unquantized
    if any(tensor is not None and tensor.data_ptr() % 16 for tensor in read):
        raise ValueError("a shared expert's tensors must start on 16-byte boundaries")


def _check_epilogue(call: MoECall, epilogue: Epilogue) -> None:
    (gate_up, down), each = call.formats, (call.gate_up.format.experts,)
    check_vectors(epilogue.down_pre_quant_scale, torch.float32, each, down.k, "pre-quant scale")
    if (adapter := epilogue.adapter) is not None:
        slots = call.x.shape[0] * call.routing.shape[1]
        width = gate_up.n if adapter.perm is None else adapter.gate_up.shape[-1]
        check_vectors(adapter.gate_up, call.out.dtype, (slots,), width, "adapter's terms")
        check_vectors(adapter.perm, torch.int32, each, down.k, "adapter's order")


def check_map(input_map: InputMap, experts: int, k: int, x: Tensor, static_scale: Tensor | None) -> None:
    check_vectors(input_map.perm, torch.int32, (1, experts), k, "input order")
    check_vectors(input_map.pre_quant_scale, torch.float32, (1, experts), k, "pre-quant scale")
    if input_map.perm is None and x.shape[-1] != k:
        raise ValueError(f"the weight takes rows of {k}, not of {x.shape[-1]}")
    if static_scale is not None:
        check_scale(static_scale, 1, "static")


def check_vectors(
    vectors: Tensor | None, dtype: torch.dtype, counts: tuple[int, ...], width: int, what: str
) -> None:
    if vectors is None:
        return
    fits = vectors.shape in [(count, width) for count in counts] and vectors.is_contiguous()
    if not fits or vectors.dtype != dtype:
        raise ValueError(
            f"the {what} must be contiguous {dtype} of shape {(counts[-1], width)}, "
            f"not {vectors.dtype} {tuple(vectors.shape)}"
        )


def check_rows(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    static: Tensor | None,
    pre_quant_scale: Tensor | None,
) -> None:
    if weight is not None and weight.shape != x.shape[-1:]:
        raise ValueError(f"a norm weight of shape {tuple(weight.shape)} does not fit rows of {x.shape[-1]}")
    if residual is not None and residual.shape != x.shape:
        raise ValueError(f"the residual has shape {tuple(residual.shape)}, the input {tuple(x.shape)}")
    if static is not None:
        check_scale(static, 1, "static")
    check_vectors(pre_quant_scale, torch.float32, (1,), x.shape[-1], "pre-quant scale")


def check_input(q: Tensor, form: WeightFormat) -> None:
    dtype = form.activation.element.dtype
    if q.dtype != dtype or q.shape[-1] != form.k:
        raise ValueError(f"the weight takes {dtype} rows of {form.k}, not {q.dtype} of {q.shape[-1]}")


def check_scale(scale: Tensor, count: int, what: str) -> None:
    if scale.dtype != torch.float32 or scale.numel() not in (1, count) or not scale.is_contiguous():
        raise ValueError(
            f"the {what} scale must be contiguous float32 with 1 or {count} elements, "
            f"not {scale.dtype} {tuple(scale.shape)}"
        )
