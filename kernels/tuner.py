"""Times the plans that may suit a layer, on generated weights, to find the fastest at each batch size."""

import functools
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

        def linear(
            weight: KernelWeight, plan: Plan
        ) -> None:  # the kernel before it affects where its blocks land
            dense.linear(*ops.quantize(x, first.dtype), weight, None, _MODEL, plan)

        return [functools.partial(linear, copies[i % len(copies)][0]) for i in range(count)]
    gate_up, down = copies[0]
    scratch = x.new_empty(ops.moe_scratch_bytes(tokens, top_k, gate_up, down, _MODEL), dtype=torch.uint8)

    def call(weights: list[KernelWeight], routing: Chosen, plan: Plan) -> None:
        gate_up, down = weights
        experts.moe(q, scale, gate_up, down, routing, x, None, None, scratch, plan=plan)

    calls: list[Call] = []
    for i in range(count):  # in every other call some experts are more popular
        logits = (
            torch.randn(tokens, first.experts, device="cuda")
            + i % 2 * 0.4 * torch.randn(first.experts).cuda()
        )
        routing = reference.choose(Logits(logits, top_k, True)).plain()
        calls.append(functools.partial(call, copies[i % len(copies)], routing))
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


def _fastest(rows: int, layer: Layer, time: Callable[[Plan], float]) -> Plan:
    """For each tile width within reach of an expert's rows, improve one product's tile after the other."""
    each, measured = rows / layer[0].experts, functools.cache(time)
    fewest = min(each / (8 if len(layer) == 1 else 1), 128)
    options = [plans.candidates(form) for form in layer]
    finalists = []
    for width in {tile.tokens for tile in options[0] if fewest <= tile.tokens <= max(8 * each, 16)}:
        # With mixed back ends, a product may lack this width and take its next wider one.
        widths = [min((t.tokens for t in tiles if t.tokens >= width), default=0) for tiles in options]
        if not all(widths):
            continue
        fitting = [[t for t in tiles if t.tokens == n] for tiles, n in zip(options, widths, strict=True)]
        best = Plan(plans.even_rows(rows, width) if len(layer) == 1 else width, tuple(t[0] for t in fitting))
        for i in (*range(len(layer)), 0):
            trials = [replace(best, tiles=(*best.tiles[:i], t, *best.tiles[i + 1 :])) for t in fitting[i]]
            best, *others = sorted(trials, key=measured)
            finalists += [best, *others[:1]]
    return min(sorted(set(finalists), key=measured)[:3], key=lambda plan: measured(plan) + time(plan))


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
        yield Entry(tokens * top_k, _fastest(tokens * top_k, layer, time).tiles)
    torch.cuda.empty_cache()  # each graph leaves a pool of memory that no other can use
