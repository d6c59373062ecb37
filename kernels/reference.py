"""Every op in plain PyTorch, with the kernels' arithmetic. This is their specification, and the CPU path.

A reference weight is held already expanded to 8 bits, twice the size of the packed one:
`values` [E, N, K], `channel_scales` [E, N], and float32 `group_scales` [E, N, G] (empty unless exact).
"""

import functools

import torch
from torch import Tensor

from .moe import Activation, Epilogue, MoECall, RouterLogits, SharedExpert, TopK
from .norm import Norm
from .quant_types import Element
from .weights import InputMap, KernelWeight

SMALLEST_SCALE = 1e-30  # an all-zero row gets this scale and exact zeros


def quantize(x: Tensor, dtype: torch.dtype, static_scale: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """x ≈ q * scale. Without a static scale each row gets its own, which is NaN if the row holds one."""
    x, element = x.float(), Element.of(dtype)
    largest = element.largest
    if static_scale is None:
        scale = (x.abs().amax(-1, keepdim=True) * (1 / largest)).clamp(min=SMALLEST_SCALE)
    else:
        scale = static_scale
    scaled = (x * scale.reciprocal()).clamp_(-largest, largest)
    return (scaled if element.floating else scaled.round_()).to(dtype), scale


def mapped(x: Tensor, input_map: InputMap, expert: int = 0) -> Tensor:
    """x [..., K] as one expert's weight must meet it, in float32."""
    x = x.float()
    if input_map.perm is not None:
        perm = input_map.perm[expert % len(input_map.perm)]
        x = torch.where(perm >= 0, x[..., perm], 0)
    return (
        x
        if input_map.pre_quant_scale is None
        else x * input_map.pre_quant_scale[expert % len(input_map.pre_quant_scale)]
    )


def activate(x: Tensor, a: Activation) -> Tensor:
    """The activation of float32 x [..., N], which has its gates first."""
    gate, up = x.chunk(2, -1) if a.gated else (x, None)
    if a.limit is not None and not a.clamps_result:
        gate = gate.clamp(max=a.limit)
    y = {
        "silu": lambda: gate * torch.sigmoid(a.alpha * gate),
        "gelu": lambda: torch.nn.functional.gelu(gate),
        "gelu_tanh": lambda: torch.nn.functional.gelu(gate, approximate="tanh"),
        "relu2": lambda: gate.relu().square(),
        "situ": lambda: a.gate_cap * torch.tanh(gate / a.gate_cap) * torch.sigmoid(gate),
    }[a.function]()
    if a.limit is not None and a.clamps_result:
        y = y.clamp(max=a.limit)
    if up is None:
        return y
    if a.limit is not None:
        up = up.clamp(-a.limit, a.limit)
    return y * ((up if a.up_cap is None else a.up_cap * torch.tanh(up / a.up_cap)) + a.beta)


def rms_norm(
    x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, zero_centered: bool
) -> tuple[Tensor, Tensor | None]:
    """The normed values and the new residual, rounded where vLLM's own norms round them."""
    total = x.float() if residual is None else x.float() + residual.float()
    unit = total * torch.rsqrt(total.square().mean(-1, keepdim=True) + eps)
    normed = unit * (weight.float() + 1) if zero_centered else unit.to(weight.dtype).float() * weight.float()
    return normed.to(x.dtype), None if residual is None else total.to(x.dtype)


def norm(x: Tensor, call: Norm) -> None:
    """Fill its outputs with `rms_norm` of x, and `quantize` of the normed values."""
    total = q = scales = None
    if call.weight is not None:
        x, total = rms_norm(x, call.residual, call.weight, call.eps, call.zero_centered)
    if call.q is not None and call.group_size is not None:
        q, scales = quantize(x.reshape(-1, x.shape[-1] // call.group_size, call.group_size), call.q.dtype)
        q, scales = q.view(x.shape), scales[..., 0].T
    elif call.q is not None:
        q, scales = quantize(mapped(x, InputMap(None, call.pre_quant_scale)), call.q.dtype, call.static_scale)
    for output, value in (call.q, q), (call.scales, scales), (call.normed, x), (call.total, total):
        if output is not None and value is not None:
            output.copy_(value)


def float_mm(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """An unquantized linear, such as a router: x [..., K] times weight [N, K] transposed, in float32."""
    return torch.nn.functional.linear(x.float(), weight.float(), None if bias is None else bias.float())


@functools.cache
def _cpu_has_int8_gemm() -> bool:
    # Without VNNI, PyTorch's integer GEMM is either slow or saturates.
    return torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.cpu._is_vnni_supported()


def _widen_fp8(values: Tensor) -> Tensor:
    """`values.float()` for finite values, which a CPU would convert one at a time."""
    if not values.is_cpu:
        return values.float()
    # With its sign left at the top, an FP8 number's bits are those of a float16 that is 256 times smaller.
    bits = values.view(torch.int8).short().bitwise_left_shift_(7).bitwise_and_(~0x4000)
    return bits.view(torch.float16).float().mul_(256)


def widened(values: Tensor, scales: Tensor, group_size: int) -> Tensor:
    """FP8 values [..., K] times the scales [..., G] of their groups, as float32."""
    return _widen_fp8(values) * scales.repeat_interleave(group_size, -1)[..., : values.shape[-1]]


def dot(q: Tensor, values: Tensor) -> Tensor:
    """q [M, K] times values [N, K] transposed, as float32. INT8 sums are exact until that last rounding."""
    if Element.of(q.dtype).floating:
        return q.float() @ _widen_fp8(values).T
    if q.is_cpu and _cpu_has_int8_gemm():
        return torch._int_mm(q.contiguous(), values.contiguous().T).float()
    # 1024 products of bytes sum exactly in float32.
    if q.shape[-1] <= 1024:
        return q.float() @ values.float().T
    pieces = zip(q.split(1024, -1), values.split(1024, -1), strict=True)
    return torch.stack([(a.float() @ b.float().T).int() for a, b in pieces]).sum(0).float()


def scaled_mm(
    q: Tensor,
    scale: Tensor,
    values: Tensor,
    channel_scales: Tensor,
    bias: Tensor | None,
    out_dtype: torch.dtype,
) -> Tensor:
    """An 8-bit linear: q [..., K] with its scale, against values [N, K] with a scale for each channel."""
    y = dot(q.reshape(-1, q.shape[-1]), values) * channel_scales.reshape(-1) * scale.reshape(-1, 1)
    return (y if bias is None else y + bias).to(out_dtype).view(*q.shape[:-1], len(values))


def _gemm(q: Tensor, scale: Tensor, weight: KernelWeight, expert: int) -> Tensor:
    values = weight.values[expert]
    if weight.format.exact:
        size, scales = weight.format.group_size, weight.group_scales[expert]
        total = q.new_zeros((len(q), len(values)), dtype=torch.float32)
        for group, (a, b) in enumerate(zip(q.split(size, -1), values.split(size, -1), strict=True)):
            total += dot(a, b) * scales[:, group]
    else:
        total = dot(q, values)
    return total.mul_(weight.channel_scales[expert]).mul_(scale.reshape(-1, 1))


def linear(
    q: Tensor, scale: Tensor, weight: KernelWeight, bias: Tensor | None, out_dtype: torch.dtype
) -> Tensor:
    """q [M, K] with its scale, times the weight transposed, plus the bias."""
    y = _gemm(q, scale, weight, 0)
    return (y if bias is None else y + bias).to(out_dtype)


def _best(values: Tensor, count: int) -> Tensor:
    """Of equal values, the one with the lowest index comes first."""
    return values.sort(dim=-1, descending=True, stable=True).indices[:, :count]


def _scored_top_k(routing: RouterLogits) -> tuple[Tensor, Tensor]:
    """A group counts for its best score, or with a bias for the sum of its best two."""
    logits, scoring = routing.logits.float(), routing.scoring
    scores = {
        "softmax": lambda: logits.softmax(-1),
        "sigmoid": logits.sigmoid,
        "sqrtsoftplus": lambda: torch.nn.functional.softplus(logits).sqrt(),
    }[scoring.function]()
    merits = scores if routing.bias is None else scores + routing.bias.float()
    if scoring.groups > 1:
        groups = merits.unflatten(-1, (scoring.groups, -1))
        totals = groups.topk(1 if routing.bias is None else 2).values.sum(-1)
        barred = torch.ones_like(totals, dtype=torch.bool).scatter(
            1, _best(totals, scoring.top_groups), False
        )
        merits = groups.masked_fill(barred[..., None], -torch.inf).flatten(-2)
    weights = scores.gather(-1, ids := _best(merits, routing.top_k))
    if routing.renormalize:
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
    return ids, weights * scoring.scale


def top_k(routing: RouterLogits) -> TopK:
    """Each row's `top_k` best experts, and their scores as weights."""
    if routing.plain:
        logits = routing.logits.float()
        ids = _best(logits, routing.top_k)
        weights = (
            logits.gather(-1, ids).softmax(-1) if routing.renormalize else logits.softmax(-1).gather(-1, ids)
        )
    else:
        ids, weights = _scored_top_k(routing)
    if routing.expert_scales is not None:
        weights = weights * routing.expert_scales[ids]
    return TopK(ids if routing.padding is None else ids.masked_fill(routing.padding[:, None], -1), weights)


def _intermediate(
    x: Tensor, weights: Tensor, call: MoECall, expert: int, slots: Tensor, adapter_input: Tensor | None
) -> Tensor:
    """From the gate/up GEMM's output for these slots. It also fills their rows of the `adapter_input`."""
    epilogue = call.epilogue or Epilogue()
    adapter = epilogue.adapter
    if adapter is not None:
        halves = adapter.gate_up[slots].unflatten(-1, (1 + call.activation.gated, -1))
        x = x + mapped(halves, InputMap(adapter.perm), expert).flatten(-2)
    x = x * weights if epilogue.weight_on_input else x
    x = activate(x if call.gate_up_bias is None else x + call.gate_up_bias[expert], call.activation)
    if adapter is not None and adapter_input is not None:
        perm = torch.arange(x.shape[1], device=x.device) if adapter.perm is None else adapter.perm[expert]
        adapter_input[slots[:, None], perm[perm >= 0]] = x[:, perm >= 0].to(adapter_input.dtype)
    return x if epilogue.down_pre_quant_scale is None else x * epilogue.down_pre_quant_scale[expert]


def shared_expert(x: Tensor, shared: SharedExpert, quantized: tuple[Tensor, Tensor] | None = None) -> Tensor:
    """sigmoid(gate(x)) * down(silu(gates(x)) * ups(x)). As in vLLM, every step rounds to the type of x.

    8-bit weights quantize their inputs per token; x may have been `quantized` already.
    """

    def project(
        rows: Tensor, weight: Tensor, scales: Tensor | None, ready: tuple[Tensor, Tensor] | None = None
    ) -> Tensor:
        if scales is None:
            return (rows.float() @ weight.float().T).to(x.dtype)
        return scaled_mm(*(ready or quantize(rows, weight.dtype)), weight, scales, None, x.dtype)

    gates, ups = project(x, shared.gate_up, shared.gate_up_scales, quantized).chunk(2, -1)
    y = project(torch.nn.functional.silu(gates) * ups, shared.down, shared.down_scales)
    return y if shared.gate is None else project(x, shared.gate, None).sigmoid() * y


def add_shared(routed: Tensor, shared: Tensor, routed_scale: float) -> Tensor:
    """In float32, rounded once."""
    return (shared.float() + routed_scale * routed.float()).to(routed.dtype)


def moe(call: MoECall) -> None:
    """out[m] = sum over j of weight[m, j] * down(quantize(activate(gate_up(x[m])))), expert ids[m, j].

    The intermediate and each term are rounded to the output's type; terms are added in float32, in order.
    With a down bias, a term is weighted after it is rounded. With an epilogue, the gate/up GEMM's output is
    rounded in place of the intermediate. With an input map, each expert maps x and quantizes it for itself.
    A shared expert is added to the rounded sum, in every row. A `norm` then reads the output.
    """
    gate_up, down, epilogue, out = call.gate_up, call.down, call.epilogue, call.out
    routing = top_k(call.routing) if isinstance(call.routing, RouterLogits) else call.routing
    (tokens, choices), experts, dtype = (
        routing.shape,
        gate_up.format.experts,
        gate_up.format.activation.element.dtype,
    )
    ids, weights = routing.ids.flatten().long(), routing.weights.flatten().float()
    if call.expert_map is not None:
        known = (ids >= 0) & (ids < len(call.expert_map))
        ids = torch.where(known, call.expert_map[ids * known], -1)
    x, scale = call.x, call.x_scale
    if scale is None and not call.input_map:
        x, scale = quantize(x, dtype, call.input_scale)
    terms = out.new_zeros((tokens * choices, out.shape[-1]))
    adapter_input = None if epilogue is None else epilogue.adapter_input(call.activation)
    valid = (ids >= 0) & (ids < experts)
    for expert in ids[valid].unique().tolist():
        slots = (ids == expert).nonzero()[:, 0]
        rows, weight = slots // choices, weights[slots, None]
        if scale is None:
            own = mapped(x[rows], call.input_map or InputMap(), expert)
            products = _gemm(*quantize(own, dtype, call.input_scale), gate_up, expert)
        else:
            products = _gemm(x[rows], scale.reshape(-1).expand(tokens)[rows], gate_up, expert)
        if epilogue is None:
            hidden = _intermediate(products, weight, call, expert, slots, None).to(out.dtype)
        else:
            hidden = _intermediate(products.to(out.dtype).float(), weight, call, expert, slots, adapter_input)
        if call.down_bias is not None or (epilogue is not None and epilogue.weight_on_input):
            weight = torch.ones_like(weight)
        static = call.down_input_scale
        static = None if static is None else static.reshape(-1).expand(experts)[expert]
        hidden_q, hidden_scale = quantize(hidden, dtype, static)
        term = _gemm(hidden_q, hidden_scale * weight, down, expert)
        terms[slots] = (term if call.down_bias is None else term + call.down_bias[expert]).to(out.dtype)
    parts = [terms * torch.where(valid, weights, 0)[:, None] if call.weighs_terms else terms]
    if epilogue is not None and epilogue.adapter is not None and adapter_input is not None:
        parts.append(torch.where(valid[:, None], epilogue.adapter.down(adapter_input), 0))
    total = torch.zeros_like(out, dtype=torch.float32)
    for choice in range(choices):
        for part in parts:
            total += part[choice::choices]
    out.copy_(total)
    if (shared := call.shared) is not None:
        wide = call.x if shared.unquantized is None else shared.unquantized
        y = shared_expert(wide, shared, None if call.x_scale is None else (call.x, call.x_scale))
        out.copy_(add_shared(out, y, shared.routed_scale))
    if (given := call.shared_output) is not None:
        y = given.values if given.gates is None else given.gates * given.values
        out.copy_(add_shared(out, y, given.routed_scale))
    if call.norm is not None:
        norm(out, call.norm)
