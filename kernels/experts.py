"""A MoE layer on the GPU: sort, gate/up product, quantize, down product, sum.

No step waits for the host, and on Hopper each starts while the one before is ending. There a few tokens
take the two kernels of `hopper.direct` instead.
"""

import functools
import math
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from . import plans, replay
from .hopper import direct
from .hopper import route as hopper_route
from .multiply import multiply
from .portable import expert_rows
from .portable import route as portable_route
from .portable.combine import combine
from .portable.rows import quantize_rows
from .product import Product
from .routing import Chosen, Logits, Schedule, most_tiles
from .variants import Activation, InputMap, Variant
from .weights import KernelWeight, WeightFormat, ceil_div, round_up

Part = tuple[tuple[int, ...], torch.dtype]
_ALIGNMENT = 256
_warm: set[tuple[object, ...]] = set()


def _sorts_on_hopper(gate_up: WeightFormat) -> bool:
    return gate_up.backend == "hopper" and gate_up.experts <= hopper_route.MOST_EXPERTS


def fuses_top_k(gate_up: WeightFormat, experts_in_router: int, top_k: int) -> bool:
    fits = experts_in_router <= hopper_route.MOST_EXPERTS and top_k <= hopper_route.MOST_CHOICES
    return gate_up.reference or (fits and _sorts_on_hopper(gate_up))


def _parts(
    slots: int, tile_rows: int, gate_up: WeightFormat, down: WeightFormat, dtype: torch.dtype, gathers: bool
) -> list[Part]:
    """What the scratch holds. The last part is first the 16-bit intermediate and then the terms."""
    intermediate = down.columns if gate_up.gated else gate_up.rows
    return [
        ((1 + most_tiles(slots, down.experts, tile_rows), 4), torch.int32),
        *[((slots,), torch.int32)] * 3,
        *[((slots,), torch.float32)] * 3,
        ((slots, down.columns), down.dtype),
        ((slots if gathers else 0, gate_up.columns), gate_up.dtype),
        ((slots * max(down.rows, intermediate),), dtype),
    ]


def _size(part: Part) -> int:
    return math.prod(part[0]) * part[1].itemsize


def _cut(scratch: Tensor, parts: list[Part]) -> Iterator[Tensor]:
    start = -scratch.data_ptr() % _ALIGNMENT
    for shape, dtype in parts:
        size = _size((shape, dtype))
        flat = scratch[start : start + size].view(dtype)
        yield flat if len(shape) == 1 else flat.view(*shape)
        start += round_up(size, _ALIGNMENT)


@functools.lru_cache(maxsize=2**14)
def scratch_bytes(
    tokens: int,
    top_k: int,
    gate_up: WeightFormat,
    down: WeightFormat,
    out_dtype: torch.dtype,
    gathers: bool = False,
) -> int:
    parts = _parts(tokens * top_k, 16, gate_up, down, out_dtype, gathers)
    return _ALIGNMENT + sum(round_up(_size(part), _ALIGNMENT) for part in parts)


def _quantize(
    x: Tensor, dtype: torch.dtype, static_scale: Tensor | None, factors: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Runs at the same time as the sort, which must be the last kernel launched."""
    q = replay.temporary(x, x.shape, dtype)
    scale = replay.temporary(x, (len(x),), torch.float32) if static_scale is None else static_scale
    quantize_rows(x, None, None, 0.0, False, static_scale, q, scale, independent=True, column_factors=factors)
    return q, scale


def moe(
    x: Tensor,
    scale: Tensor | None,
    gate_up: KernelWeight,
    down: KernelWeight,
    routing: Chosen | Logits,
    out: Tensor,
    expert_map: Tensor | None,
    down_input_scale: Tensor | None,
    scratch: Tensor | None,
    input_scale: Tensor | None = None,
    plan: plans.Plan | None = None,
    inputs: InputMap | None = None,
    variant: Variant | None = None,
) -> None:
    """See `ops.moe`. With a `plan`, a batch of any size runs in tiles."""
    (tokens, top_k), layer, x = routing.shape, (gate_up.format, down.format), x.contiguous()
    needed = scratch_bytes(tokens, top_k, *layer, out.dtype, inputs is not None and inputs.gathers)
    if scratch is None:
        scratch = replay.temporary(x, (needed,), torch.uint8)
    elif scratch.numel() < needed:
        raise ValueError(f"{tokens} tokens need {needed} bytes of scratch, not {scratch.numel()}")
    operands = gate_up, down, routing, out, expert_map, down_input_scale
    if plan is None and inputs is None and direct.shapes(1, top_k, *layer, x.device):
        routed = down.format.experts if expert_map is None else len(expert_map)
        few = plans.prefers_direct(tokens, top_k, routed, layer, x.device)
        few = few and direct.shapes(tokens, top_k, *layer, x.device) is not None
        kind = hopper_route.logit_kind(routing), x.dtype, input_scale is None, down_input_scale is None
        if (key := (layer, top_k, x.device, out.dtype, *kind)) not in _warm:  # neither path may compile later
            _warm.add(key)
            for weight in gate_up, down:
                direct.load(weight, out.dtype, routing)
            if few:
                _tiled(x, scale, *operands[:3], torch.empty_like(out), *operands[4:], scratch, input_scale)
        if few:
            (hidden,) = _cut(scratch, [((tokens * top_k, down.format.columns), out.dtype)])
            direct.moe(x, input_scale if scale is None else scale, *operands, hidden)
            return
    _tiled(x, scale, *operands, scratch, input_scale, plan, inputs, variant)


def _tiled(
    x: Tensor,
    scale: Tensor | None,
    gate_up: KernelWeight,
    down: KernelWeight,
    routing: Chosen | Logits,
    out: Tensor,
    expert_map: Tensor | None,
    down_input_scale: Tensor | None,
    scratch: Tensor,
    input_scale: Tensor | None,
    plan: plans.Plan | None = None,
    inputs: InputMap | None = None,
    variant: Variant | None = None,
) -> None:
    (tokens, top_k), form, dtype = routing.shape, down.format, out.dtype
    if variant is None and not gate_up.format.gated:  # the tuner knows a layer only by its weights
        variant = Variant(Activation(gated=gate_up.format.rows != form.columns))
    slots, gathers = tokens * top_k, inputs is not None and inputs.gathers
    local_slots = slots if expert_map is None else ceil_div(slots * form.experts, len(expert_map))
    plan = plan or plans.choose(local_slots, (gate_up.format, form), x.device)
    rows = plan.tile_rows
    tiles, positions, sources, ids, weights, row_scales, row_weights, hidden_q, expanded, wide = _cut(
        scratch, _parts(slots, rows, gate_up.format, form, dtype, gathers)
    )
    schedule = Schedule(form.experts, rows, tiles, positions, sources, row_weights, Chosen(ids, weights))
    out_scales = down_input_scale if variant is None else None  # a variant's own kernel applies them
    if _sorts_on_hopper(gate_up.format):
        hopper_route.run(routing, schedule, expert_map, out_scales)
    else:
        assert isinstance(routing, Chosen)
        portable_route.run(routing, schedule, expert_map, out_scales)
    if inputs is not None and gathers:
        expert_rows.expand(x, inputs, input_scale, expanded, row_scales, schedule)
        x, scale = expanded, row_scales
    elif scale is None:
        x, scale = _quantize(x, form.dtype, input_scale, None if inputs is None else inputs.factors)

    static = out_scales is not None
    width = form.columns if variant is None else gate_up.format.rows
    hidden = hidden_q if static else wide[: slots * width].view(slots, width)
    first = Product(
        x, scale, gate_up, hidden, dtype, rows, tiles, None if gathers else sources, None, out_scales
    )
    multiply(first, plan, 0)
    bias = None if variant is None else variant.down_bias
    row_experts, kept = None if bias is None else ids, None  # only the sort uses the ids
    if variant is not None:
        kept = expert_rows.activate(
            hidden, variant, down_input_scale, schedule, hidden_q, row_scales, row_experts, top_k
        )
    elif not static:
        quantize_rows(
            hidden,
            None,
            None,
            0.0,
            False,
            None,
            hidden_q,
            row_scales,
            factors=row_weights,
            used_rows=tiles[0, 1],
        )
    second = Product(hidden_q, row_weights if static else row_scales, down, hidden, dtype, rows, tiles)
    weighted = bias is not None and variant is not None and not variant.weight_on_input
    step = plans.down_columns(slots, form) if bias is None and kept is None else form.rows
    for start in range(0, form.rows, step):
        part = out[:, start : start + step]
        terms = wide[: slots * part.shape[1]].view(slots, -1)
        multiply(replace(second, out=terms, first_channel=start), plan, 1)
        extra = variant.adapter.down(kept) if variant and variant.adapter and kept is not None else None
        combine(terms, positions, part, bias, row_experts, row_weights if weighted else None, extra)
