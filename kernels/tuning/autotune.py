"""Times the plans that may suit a layer, on generated weights, to find the fastest at each batch size."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import torch

from .. import ops, reference
from ..gemm import dense
from ..moe import Activation, Epilogue, MoECall, RouterLogits, pipeline
from ..ops.checks import check_moe
from ..weights import KernelWeight, LayerFormats
from . import plans
from .files import Entry
from .plans import Plan
from .samples import prepared, random_weight

TOKENS = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192)
_MODEL = torch.bfloat16
_CACHE_BYTES = 200 * 2**20  # weights are rotated until this much has passed, so that they come from memory

Call = Callable[[Plan | None], object]


def device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device())


def _copies(layer: LayerFormats) -> list[list[KernelWeight]]:
    weights = [prepared(random_weight(form, device()), form) for form in layer]
    copies = [weights]
    while len(copies) < min(max(_CACHE_BYTES / sum(form.packed_bytes for form in layer), 2), 32):
        copies.append(
            [replace(w, values=w.values.clone(), group_scales=w.group_scales.clone()) for w in weights]
        )
    return copies


def _calls(copies: list[list[KernelWeight]], tokens: int, top_k: int) -> list[Call]:
    """Calls of one layer, which go round the copies of its weights."""
    first, device = copies[0][0].format, copies[0][0].values.device
    x, dtype = torch.randn(tokens, first.k, dtype=_MODEL, device=device), first.activation.element.dtype
    turns = [copies[i % len(copies)] for i in range(max(len(copies), 8) if tokens <= 512 else 2)]
    if len(copies[0]) == 1:

        def linear(weight: KernelWeight, plan: Plan | None) -> None:
            q, scale = ops.quantize(x, dtype)  # the kernel before a GEMM affects where its blocks land
            dense.linear(q, scale, weight, None, _MODEL, plan)

        return [functools.partial(linear, weight) for (weight,) in turns]
    second, (q, scale) = copies[0][1].format, ops.quantize(x, dtype)
    out = x.new_empty(tokens, second.n)
    scratch = x.new_empty(ops.moe_scratch_bytes(tokens, top_k, first, second, _MODEL), dtype=torch.uint8)
    activation = Activation(gated=first.n != second.k)
    calls: list[Call] = []
    for i, (gate_up, down) in enumerate(turns):
        popularity = i % 2 * 0.4 * torch.randn(first.experts, device=device)  # uneven in every other call
        logits = torch.randn(tokens, first.experts, device=device) + popularity
        routing = reference.top_k(RouterLogits(logits, top_k, renormalize=True)).contiguous()
        call = MoECall(
            x=q,
            x_scale=scale,
            gate_up=gate_up,
            down=down,
            routing=routing,
            out=out,
            activation=activation,
            epilogue=None if first.gated == activation.gated else Epilogue(),
            scratch=scratch,
        )
        check_moe(call)
        calls.append(functools.partial(pipeline.run, call))
    return calls


def _milliseconds(calls: list[Call], plan: Plan | None) -> float:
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


def _fastest(m: int, layer: LayerFormats, time: Callable[[Plan], float]) -> Plan:
    """For each tile height within reach of an expert's rows, improve one GEMM's tile after the other."""
    each, measured = m / layer[0].experts, functools.cache(time)
    fewest = min(each / (8 if len(layer) == 1 else 1), 128)
    options = [plans.candidates(form) for form in layer]
    finalists = []
    for height in {tile.m for tile in options[0] if fewest <= tile.m <= max(8 * each, 16)}:
        # With mixed back ends, a GEMM may lack this height and take its next larger one.
        heights = [min((t.m for t in tiles if t.m >= height), default=0) for tiles in options]
        if not all(heights):
            continue
        fitting = [[t for t in tiles if t.m == n] for tiles, n in zip(options, heights, strict=True)]
        best = Plan(plans.even_tile_m(m, height) if len(layer) == 1 else height, tuple(t[0] for t in fitting))
        for i in (*range(len(layer)), 0):
            trials = [replace(best, tiles=(*best.tiles[:i], t, *best.tiles[i + 1 :])) for t in fitting[i]]
            best, *others = sorted(trials, key=measured)
            finalists += [best, *others[:1]]
    return min(sorted(set(finalists), key=measured)[:3], key=lambda plan: measured(plan) + time(plan))


def microseconds(layer: LayerFormats, top_k: int, batches: Sequence[int]) -> list[float]:
    """The layer's time for each number of tokens, with the kernels that a server would take."""
    copies = _copies(layer)
    each = (_calls(copies, tokens, top_k) for tokens in batches)
    return [1000 * _milliseconds(calls, None) / len(calls) for calls in each]


def tune(layer: LayerFormats, top_k: int = 1) -> Iterator[Entry]:
    """One entry for each of `TOKENS`. `top_k` is how many of these experts a token visits."""
    copies = _copies(layer)
    for tokens in TOKENS:
        time = functools.partial(_milliseconds, _calls(copies, tokens, top_k))
        yield Entry(tokens * top_k, _fastest(tokens * top_k, layer, time).tiles)
    torch.cuda.empty_cache()  # each graph leaves a pool of memory that no other can use
