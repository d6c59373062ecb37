"""Every op in plain PyTorch, with the kernels' arithmetic. This is their specification, and the CPU path.

A reference weight is held already expanded to 8 bits, twice the size of the packed one:
`values` [E, N, K], `channel_scales` [E, N], and float32 `group_scales` [E, N, G] (empty unless exact).
"""

import functools

import torch
from torch import Tensor

from .routing import Chosen, Logits
from .variants import Activation, InputMap, Variant
from .weights import KernelWeight

FP8 = torch.float8_e4m3fn
LARGEST = {torch.int8: 127.0, FP8: 448.0}
SMALLEST_SCALE = 1e-30  # an all-zero row gets this scale and exact zeros


def quantize(x: Tensor, dtype: torch.dtype, static_scale: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """x ≈ q * scale. Without a static scale each row gets its own, which is NaN if the row holds one."""
    x, largest = x.float(), LARGEST[dtype]
    if static_scale is None:
        scale = (x.abs().amax(-1, keepdim=True) * (1 / largest)).clamp(min=SMALLEST_SCALE)
    else:
        scale = static_scale
    scaled = (x * scale.reciprocal()).clamp_(-largest, largest)
    return (scaled.round_() if dtype == torch.int8 else scaled).to(dtype), scale


def mapped(x: Tensor, inputs: InputMap, expert: int = 0) -> Tensor:
    """x [..., K] as one expert's weight must meet it, in float32."""
    x = x.float()
    if inputs.order is not None:
        order = inputs.order[expert % len(inputs.order)]
        x = torch.where(order >= 0, x[..., order], 0)
    return x if inputs.factors is None else x * inputs.factors[expert % len(inputs.factors)]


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
    x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, plus_one: bool
) -> tuple[Tensor, Tensor | None]:
    """The normed values and the new residual, rounded where vLLM's own norms round them."""
    total = x.float() if residual is None else x.float() + residual.float()
    unit = total * torch.rsqrt(total.square().mean(-1, keepdim=True) + eps)
    normed = unit * (weight.float() + 1) if plus_one else unit.to(weight.dtype).float() * weight.float()
    return normed.to(x.dtype), None if residual is None else total.to(x.dtype)


def router_logits(normed: Tensor, router: Tensor) -> Tensor:
    """The normed values [..., H] times the router [E, H] transposed, summed in float32."""
    return (normed.float() @ router.float().T).to(normed.dtype)


@functools.cache
def _cpu_has_int8_products() -> bool:
    # Without VNNI, PyTorch's integer product is either slow or saturates.
    return torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.cpu._is_vnni_supported()


def _widen_fp8(values: Tensor) -> Tensor:
    """`values.float()` for finite values, which a CPU would convert one at a time."""
    if not values.is_cpu:
        return values.float()
    # With its sign left at the top, an FP8 number's bits are those of a float16 that is 256 times smaller.
    bits = values.view(torch.int8).short().bitwise_left_shift_(7).bitwise_and_(~0x4000)
    return bits.view(torch.float16).float().mul_(256)


def dot(q: Tensor, values: Tensor) -> Tensor:
    """q [M, K] times values [N, K] transposed, as float32. INT8 sums are exact until that last rounding."""
    if q.dtype != torch.int8:
        return q.float() @ _widen_fp8(values).T
    if q.is_cpu and _cpu_has_int8_products():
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


def _product(q: Tensor, scale: Tensor, weight: KernelWeight, expert: int) -> Tensor:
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
    y = _product(q, scale, weight, 0)
    return (y if bias is None else y + bias).to(out_dtype)


def choose(routing: Logits) -> Chosen:
    """The `top_k` largest of each row's softmax. Of equal logits the lowest id comes first."""
    logits = routing.logits.float()
    ids = logits.sort(dim=-1, descending=True, stable=True).indices[:, : routing.top_k]
    weights = (
        logits.gather(-1, ids).softmax(-1) if routing.renormalize else logits.softmax(-1).gather(-1, ids)
    )
    return Chosen(ids if routing.padding is None else ids.masked_fill(routing.padding[:, None], -1), weights)


def _intermediate(
    x: Tensor, weights: Tensor, variant: Variant, expert: int, slots: Tensor, adapter_input: Tensor | None
) -> Tensor:
    """From the gate/up products of these slots. It also fills their rows of the `adapter_input`."""
    adapter = variant.adapter
    if adapter is not None:
        halves = adapter.gate_up[slots].unflatten(-1, (1 + variant.activation.gated, -1))
        x = x + mapped(halves, InputMap(adapter.order), expert).flatten(-2)
    x = x * weights if variant.weight_on_input else x
    x = activate(x if variant.gate_up_bias is None else x + variant.gate_up_bias[expert], variant.activation)
    if adapter is not None and adapter_input is not None:
        order = torch.arange(x.shape[1], device=x.device) if adapter.order is None else adapter.order[expert]
        adapter_input[slots[:, None], order[order >= 0]] = x[:, order >= 0].to(adapter_input.dtype)
    return x if variant.down_factors is None else x * variant.down_factors[expert]


def moe(
    q: Tensor,
    scale: Tensor | None,
    gate_up: KernelWeight,
    down: KernelWeight,
    topk_ids: Tensor,
    topk_weights: Tensor,
    out: Tensor,
    expert_map: Tensor | None,
    down_input_scale: Tensor | None,
    inputs: InputMap | None = None,
    variant: Variant | None = None,
) -> None:
    """out[m] = sum over j of weight[m, j] * down(quantize(silu(gate(x[m])) * up(x[m]))), expert ids[m, j].

    The intermediate and each term are rounded to the output's type; terms are added in float32, in order.
    With a `variant`, the gate/up products are rounded in place of the intermediate. With `inputs`, q is not
    quantized yet: each expert maps it and quantizes it, with the static `scale` if there is one.
    """
    (tokens, top_k), experts, dtype = topk_ids.shape, gate_up.format.experts, gate_up.format.dtype
    ids, weights = topk_ids.flatten().long(), topk_weights.flatten().float()
    if expert_map is not None:
        known = (ids >= 0) & (ids < len(expert_map))
        ids = torch.where(known, expert_map[ids * known], -1)
    terms = out.new_zeros((tokens * top_k, out.shape[-1]))
    biases = (
        None if variant is None or variant.down_bias is None else torch.zeros_like(terms, dtype=torch.float32)
    )
    adapter_input = None if variant is None else variant.adapter_input()
    valid = (ids >= 0) & (ids < experts)
    for expert in ids[valid].unique().tolist():
        slots = (ids == expert).nonzero()[:, 0]
        rows, weight = slots // top_k, weights[slots, None]
        if inputs is None:
            assert scale is not None
            products = _product(q[rows], scale.reshape(-1).expand(tokens)[rows], gate_up, expert)
        else:
            products = _product(*quantize(mapped(q[rows], inputs, expert), dtype, scale), gate_up, expert)
        if variant is None:
            gate, up = products.chunk(2, -1)
            hidden = (torch.nn.functional.silu(gate) * up).to(out.dtype)
        else:
            hidden = _intermediate(
                products.to(out.dtype).float(), weight, variant, expert, slots, adapter_input
            )
            weight = torch.ones_like(weight) if variant.weight_on_input else weight
            if biases is not None and variant.down_bias is not None:
                biases[slots] = variant.down_bias[expert] * weight
        static = None if down_input_scale is None else down_input_scale.reshape(-1).expand(experts)[expert]
        hidden_q, hidden_scale = quantize(hidden, dtype, static)
        terms[slots] = _product(hidden_q, hidden_scale * weight, down, expert).to(out.dtype)
    parts = [terms] if biases is None else [terms, biases]
    if variant is not None and variant.adapter is not None and adapter_input is not None:
        parts.append(torch.where(valid[:, None], variant.adapter.down(adapter_input), 0))
    total = torch.zeros_like(out, dtype=torch.float32)
    for choice in range(top_k):
        for part in parts:
            total += part[choice::top_k]
    out.copy_(total)
