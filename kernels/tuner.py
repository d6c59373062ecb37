"""Times the plans that may suit a layer, on generated weights to find the fastest at each batch size."""

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch

from . import dense, experts, ops, plans, reference
from .plans import Layer, Plan
from .routing import Chosen, Logits
from .tuning_files import Entry
from .weights import Int4Weight, KernelWeight, WeightFormat, ceil_div

TOKENS = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192)
_MODEL = torch.bfloat16
_CACHE_BYTES = 200 * 2**20  # weights are rotated until this much has passed, so that they come from memory

Call = Callable[[Plan], object]


def device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device())


def _generate(form: WeightFormat) -> KernelWeight:
    shape = (form.experts, form.rows)
    codes = torch.randint(256, (*shape, ceil_div(form.columns, 2)), dtype=torch.uint8, device="cuda")
    scales = torch.empty(*shape, ceil_div(form.columns, form.group_size), device="cuda").uniform_(
        0.003, 0.006
    )
    scales[..., 1:] /= 300 if form.exact else 1
    weight = Int4Weight(codes, scales, None, form.group_size, form.columns)
    return ops.prepare(weight, form.dtype, form.gated, "auto" if form.backend == "hopper" else form.backend)


def _calls(copies: list[list[KernelWeight]], tokens: int, top_k: int) -> list[Call]:
    first = copies[0][0].format
    x = torch.randn(tokens, first.columns, dtype=_MODEL, device="cuda")
    q, scale = ops.quantize(x, first.dtype)
    count = max(len(copies), 8) if tokens <= 512 else 2
    if len(copies[0]) == 1:
        weights = [copies[i % len(copies)][0] for i in range(count)]
        return [functools.partial(dense.linear, q, scale, weight, None, _MODEL) for weight in weights]
    gate_up, down = copies[0]
    scratch = x.new_empty(ops.moe_scratch_bytes(tokens, top_k, gate_up, down, _MODEL), dtype=torch.uint8)

    def call(gate_up: KernelWeight, down: KernelWeight, routing: Chosen, plan: Plan) -> None:
        experts.moe(q, scale, gate_up, down, routing, x, None, None, scratch, plan=plan)

    calls: list[Call] = []
    for i in range(count):  # in every other call some experts are more popular
        logits = (
            torch.randn(tokens, first.experts, device="cuda")
            + i % 2 * 0.4 * torch.randn(first.experts).cuda()
        )
        routing = reference.choose(Logits(logits, top_k, True)).plain()
        calls.append(functools.partial(call, *copies[i % len(copies)], routing))
    return calls


def _milliseconds(calls: list[Call], plan: Plan) -> float:
    calls[0](plan)
    graph, times = torch.cuda.CUDAGraph(), []
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        stream.wait_stream(torch.cuda.default_stream())
        graph.capture_begin()
        for call in calls:
            call(plan)
        graph.capture_end()
        for _ in range(4):
            start, stop = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            start.record()
            graph.replay()
            stop.record()
            stop.synchronize()
            times.append(start.elapsed_time(stop))
    return min(times[1:])


def _plans(rows: int, layer: Layer) -> Iterator[Plan]:
    """Those whose tiles are within reach of the rows that an expert gets."""
    each = rows / layer[0].experts
    for tiles in itertools.product(*map(plans.candidates, layer)):
        most = min(tile.tokens for tile in tiles)
        alike = len({tile.tokens for tile in tiles}) == 1 or len({type(tile) for tile in tiles}) > 1
        if alike and min(each / (8 if len(layer) == 1 else 1), 128) <= most <= max(8 * each, 16):
            yield Plan(plans.even_rows(rows, most) if len(layer) == 1 else most, tiles)


def tune(layer: Layer, top_k: int = 1) -> Iterator[Entry]:
    """One entry for each of `TOKENS`. `top_k` is how many of these experts a token visits."""
    weights = [_generate(form) for form in layer]
    copies = [weights]
    while len(copies) < min(max(_CACHE_BYTES / sum(form.packed_bytes for form in layer), 2), 32):
        copies.append(
            [replace(w, values=w.values.clone(), group_scales=w.group_scales.clone()) for w in weights]
        )
    for tokens in TOKENS:
        time = functools.partial(_milliseconds, _calls(copies, tokens, top_k))
        finalists = sorted(_plans(tokens * top_k, layer), key=time)[:3]
        yield Entry(tokens * top_k, min(finalists, key=lambda plan: time(plan) + time(plan)).tiles)
