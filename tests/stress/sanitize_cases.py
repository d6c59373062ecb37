"""A launch of every kernel at small ragged shapes, and the processes of `sanitize` that run them.

One process builds a case's tensors and saves the call. A sanitized one only loads and runs it, so nothing but
the plugin's kernels is instrumented, and each tensor is an allocation of its exact size.
"""

import hashlib
import json
import sys
import traceback
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tests.support import kernels as k
from vllm_w4a8.kernels import backends, ops, reference
from vllm_w4a8.kernels.gemm import dense
from vllm_w4a8.kernels.moe import (
    Activation,
    Adapter,
    Epilogue,
    RouterLogits,
    Routing,
    Scoring,
    TopK,
    pipeline,
    scratch,
)
from vllm_w4a8.kernels.quant_types import FP4, INT4, Element
from vllm_w4a8.kernels.runtime.device import capability
from vllm_w4a8.kernels.triton import gptq, norm_quant
from vllm_w4a8.kernels.tuning.plans import Plan
from vllm_w4a8.kernels.tuning.tiles import Tile
from vllm_w4a8.kernels.weights import InputMap

Call = Callable[[], Any]  # returns tensors
OVERRUN = "planted overrun"


def _random(*shape: int, dtype: torch.dtype = k.MODEL) -> Tensor:
    return torch.randn(shape, device=k.DEVICE).to(dtype)


def _positive(*shape: int, size: float = 1.0) -> Tensor:
    return (torch.rand(shape, device=k.DEVICE) + 1) * size


def _order(count: int, width: int, padding: int) -> Tensor:
    return (_random(count, width, dtype=torch.float32).argsort(-1) - padding).clamp(min=-1).int()


def _apart(memory: Tensor, *parts: scratch.Part) -> Iterator[Tensor]:
    """In place of `scratch.cut`: an overrun from one part of the scratch into the next then shows."""
    for shape, dtype in parts:
        # The GEMMs look a tile up before they know the count, and then drop the entries beyond it.
        tiles = dtype == torch.int32 and len(shape) == 2
        yield torch.zeros(shape, dtype=dtype).to(k.DEVICE) if tiles else memory.new_empty(shape, dtype=dtype)


def _run_moe(x: Tensor, weights: Any, routing: Routing, plan: Plan | None, **given: Any) -> Tensor:
    out, scale = x.new_empty(len(x), weights[1].format.n), None
    if given.pop("hoisted", False):
        x, scale = ops.quantize(x, weights[0].format.activation.element.dtype, given.pop("input_scale", None))
    call = k.moe_call(x, weights, routing, out, x_scale=scale, **given)
    if plan is None:
        hidden = out.new_empty(len(x) * routing.shape[1], weights[1].format.k)
        backends.on_gpu(weights[0].format).decode.run(call, hidden)
    else:
        pipeline.run(call, plan)
    return out


def _moe(
    tile: Tile,
    dtype: torch.dtype = k.INT8,
    group: int | str = 128,
    static: bool = False,
    shape: tuple[int, int, int] = (3, 528, 400),
    tokens: int | None = None,
    top_k: int = 2,
    route: torch.dtype = torch.int32,
    mapped: bool = False,
    tiled: bool = True,
    hoisted: bool = False,
    activation: Activation = k.SILU,
    biased: bool = False,
    scored: bool = False,
) -> Call:
    """`route` is the type of the ids, some of which name no expert, or of the logits."""
    (count, hidden, width), tokens, backend = shape, tokens or 2 * tile.m + 3, k.backend_of(tile)
    n = width * (1 + activation.gated)
    weights = (
        k.prepare(k.random_weight(count, n, hidden, group=group), dtype, backend, activation.gated),
        k.prepare(k.random_weight(count, hidden, width, group=group), dtype, backend),
    )
    known, given = count + 2 * mapped, dict[str, Any](hoisted=hoisted, activation=activation)
    if biased:
        given |= dict(gate_up_bias=_random(count, n), down_bias=_random(count, hidden))
    routing: Routing
    if route.is_floating_point:
        padding = torch.arange(tokens, device=k.DEVICE) % 5 == 4 if tokens % 2 else None
        routing = RouterLogits(_random(tokens, known, dtype=route), top_k, bool(tokens % 2), padding)
        if scored:
            routing = replace(routing, scoring=Scoring("sigmoid", 4, 2, 2.5), bias=_positive(known))
    else:
        ids = reference.top_k(RouterLogits(_random(tokens, known), top_k, True)).ids.to(route).contiguous()
        ids[::5, -1], ids[3::7, 0] = -1, known
        routing = TopK(ids, _positive(tokens, top_k))
    if mapped:
        given["expert_map"] = _order(1, known, 2)[0]
    if static:
        size = 5 / Element.of(dtype).largest
        given |= dict(input_scale=_positive(1, size=size), down_input_scale=_positive(count, size=size))
    plan = Plan(tile.m, (tile, tile)) if tiled else None
    return partial(_run_moe, _random(tokens, hidden), weights, routing, plan, **given)


def _constant(value: Tensor, unused: Tensor) -> Tensor:
    return value


def _epilogue(tile: Tile, dtype: torch.dtype, activation: Activation, full: bool) -> Call:
    """If `full`, with biases, pre-quant scales, reordered columns and an adapter. Otherwise static."""
    count, hidden, width, tokens, halves = 3, 144, 80, 21, 1 + activation.gated
    weights = [
        k.prepare(k.random_weight(count, *shape), dtype, k.backend_of(tile))
        for shape in ((halves * width, hidden + 32 * full), (hidden, width))
    ]
    if full:
        terms = _random(2 * tokens, halves * (width - 16)), partial(_constant, _random(2 * tokens, hidden))
        given = dict(
            gate_up_bias=_random(count, halves * width),
            down_bias=_random(count, hidden),
            epilogue=Epilogue(
                down_pre_quant_scale=_positive(count, width),
                adapter=Adapter(*terms, _order(count, width, 16)),
            ),
            input_map=InputMap(_order(count, hidden + 32, 32), _positive(count, hidden + 32)),
        )
    else:
        given = dict(
            epilogue=Epilogue(weight_on_input=True),
            input_map=InputMap(None, _positive(count, hidden)),
            input_scale=_positive(1, size=0.05),
            down_input_scale=_positive(count, size=0.05),
        )
    routing = TopK(_order(tokens, count + 1, 1)[:, :2].contiguous(), _positive(tokens, 2))
    plan = Plan(tile.m, (tile, tile))
    return partial(_run_moe, _random(tokens, hidden), weights, routing, plan, activation=activation, **given)


def _dense(
    tile: Tile,
    dtype: torch.dtype = k.INT8,
    group: int = 128,
    shape: tuple[int, int] = (80, 5136),  # more steps than any pipeline has stages
    tokens: int | None = None,
    uneven: bool = False,
    model: torch.dtype = k.MODEL,
) -> Call:
    weight = k.prepare(k.random_weight(*shape, group=group, uneven=uneven), dtype, k.backend_of(tile))
    q, scale = k.random_rows(tokens or tile.m + 3, shape[1], dtype)
    plan = Plan(tile.m, (tile,))
    return partial(dense.linear, q, scale, weight, _random(shape[0], dtype=model), model, plan)


def _norm(dtype: torch.dtype, width: int, static: bool) -> Call:
    residual, scale = (None, _positive(1, size=0.03)) if static else (_random(5, width), None)
    factors = None if static else _positive(1, width)
    arguments = (_random(5, width), residual, _random(width), 1e-6, static, dtype, scale)
    return partial(ops.rms_norm_quant, *arguments, keep_normed=not static, pre_quant_scale=factors)


def _router(dtype: torch.dtype, width: int, static: bool) -> Call:
    residual, scale = (None, _positive(1, size=0.03)) if static else (_random(5, width), None)
    norm = _random(5, width), residual, _random(width), 1e-6, static, dtype
    return partial(ops.rms_norm_route, *norm, _random(13, width), scale)


def _gather(dtype: torch.dtype) -> Call:
    inputs = InputMap(_order(1, 203, 32), _positive(1, 203))
    return partial(ops.quantize, _random(5, 171), dtype, input_map=inputs)


def _run_columns(*arguments: Any) -> Any:
    gptq.round_columns(*arguments)
    return arguments[:2]


def _columns(first: int, count: int, element: Element) -> Call:
    targets, errors, feedback = (_positive(2, *shape) for shape in ((count, 150), (45, 150), (45, 45)))
    return partial(_run_columns, targets, errors, _positive(2, count, 150), feedback / 16, first, element)


def _gemv(tokens: int, hoisted: bool) -> Call:
    x, values = _random(tokens, 1040), (_random(4496, 1040) * 30).clamp(-127, 127).to(k.INT8)
    inputs = reference.quantize(x, k.INT8) if hoisted else (x, None)
    return partial(ops.byte_gemv, *inputs, values, _positive(4496, 1, size=1e-3), _random(4496), k.MODEL)


def _overrun() -> Call:
    """Five rows go into room for four, which memcheck must report."""
    q = _random(4, 40, dtype=k.INT8)
    return partial(norm_quant.quantize_rows, _random(5, 40), q=q, scales=_positive(5))


def _cases() -> Iterator[tuple[str, Callable[[], Call]]]:
    cuda = [each.tiles for each in (backends.AMPERE, backends.HOPPER) if each.runs_on(capability(k.DEVICE))]
    small = [tiles[0] for tiles in (k.TRITON_TILES, *cuda)]
    for index, tile in enumerate(chain(*cuda, k.TRITON_TILES)):
        group = (32, 64, 128)[index % 3]
        yield f"{tile} int8 experts", partial(_moe, tile)
        yield f"{tile} int8 static experts", partial(_moe, tile, static=True)
        yield f"{tile} int8 bias", partial(_dense, tile)
        yield f"{tile} fp8/{group} experts", partial(_moe, tile, k.FP8, group, static=bool(index % 2))
        yield f"{tile} fp8/{group} bias", partial(_dense, tile, k.FP8, group)
        fp4, dtype = (("mxfp4", "nvfp4")[index % 2], (k.INT8, k.FP8)[index // 2 % 2])
        activation = k.RELU2 if index % 3 else k.OAI
        yield (
            f"{tile} {fp4} biased experts",
            partial(_moe, tile, dtype, fp4, activation=activation, biased=True),
        )
    for tile in small:
        name, thin = k.backend_of(tile), partial(_moe, tile, shape=(40, 48, 16))
        yield f"{name} int8/32 float16", partial(_dense, tile, group=32, model=torch.float16)
        yield f"{name} 64-bit ids, mapped", partial(thin, route=torch.int64, mapped=True)
        yield f"{name} sort in several blocks", partial(thin, tokens=701, top_k=6)
        yield f"{name} 896 experts", partial(_moe, tile, shape=(896, 16, 16), tokens=5, top_k=22)
        oai, relu2 = Activation(alpha=1.7, beta=1.0, limit=7.0), Activation("relu2", gated=False)
        yield f"{name} full epilogue", partial(_epilogue, tile, k.INT8, oai, True)
        yield f"{name} static epilogue", partial(_epilogue, tile, k.FP8, relu2, False)
        if tile in k.AMPERE_TILES:  # Hopper has the same routing kernels
            for dtype in torch.bfloat16, torch.float16, torch.float32:
                for tokens in 1, 32, 33, 200:
                    case = partial(thin, tokens=tokens, top_k=6, route=dtype, mapped=tokens % 2 == 0)
                    yield f"top-k of {tokens} {dtype} rows", case
            yield "top-k of 32", partial(thin, tokens=9, top_k=32, route=torch.float32)
            scored = partial(_moe, tile, shape=(40, 48, 16), top_k=6, route=torch.float32, scored=True)
            for tokens in 1, 33:
                yield f"biased groups of {tokens} rows", partial(scored, tokens=tokens)
            yield "decode from biased groups", partial(scored, tokens=2, tiled=False)
    for dtype in k.INT8, k.FP8:
        yield f"exact scales {dtype}", partial(_dense, small[0], dtype, 32, (33, 171), uneven=True)
        yield f"gathered rows {dtype}", partial(_gather, dtype)
        yield f"norm {dtype}", partial(_norm, dtype, 2897, False)
        yield f"static norm {dtype}", partial(_norm, dtype, 40, True)
        yield f"norm and router {dtype}", partial(_router, dtype, 2897, False)
        yield f"static norm and router {dtype}", partial(_router, dtype, 40, True)
    yield (
        "norm in blocks",
        lambda: partial(
            ops.rms_norm_quant_blocks, _random(5, 384), _random(5, 384), _random(384), 1e-6, False
        ),
    )
    yield "odd experts", partial(_moe, small[0], shape=(5, 72, 29), top_k=3)
    yield "gptq int4", partial(_columns, 0, 32, INT4)
    yield "gptq fp4, last block", partial(_columns, 32, 13, FP4)
    for dtype, group in ((k.INT8, 128), (k.FP8, 32), (k.INT8, 64)) if cuda else ():
        few = partial(_moe, small[-1], dtype, group, shape=(16, 1040, 400), tiled=False)
        for tokens in 1, 2, 11:
            name = f"decode {dtype}/{group}, {tokens} tokens"
            yield (
                f"{name} from logits",
                partial(few, tokens=tokens, top_k=6, route=k.MODEL, hoisted=tokens > 1),
            )
            chosen = partial(few, tokens=tokens, route=torch.int64, mapped=True, hoisted=tokens == 2)
            yield f"{name}, static", partial(chosen, static=True)
    for fp4, activation in (("mxfp4", k.OAI), ("nvfp4", k.RELU2)) if cuda else ():
        biased = partial(
            _moe, small[-1], group=fp4, shape=(16, 1040, 400), activation=activation, biased=True
        )
        yield f"decode {fp4}, biased", partial(biased, tokens=6, tiled=False)
    for tokens, hoisted in ((1, False), (3, True), (7, False)) if cuda else ():
        yield f"GEMV of {tokens} tokens", partial(_gemv, tokens, hoisted)
    if k.ON_GPU:  # the slowest under a sanitizer
        widest = [k.TRITON_TILES, *cuda][-1][-1]
        yield "terms dropped from L2", partial(_moe, widest, shape=(4, 1088, 16), tokens=503, top_k=4)
        for tile in small:
            yield (
                f"{k.backend_of(tile)} many tiles a block",
                partial(_dense, tile, shape=(2064, 144), tokens=403),
            )
            yield (
                f"{k.backend_of(tile)} groups of tiles",
                partial(_dense, tile, shape=(4112, 4112), tokens=19),
            )
        yield "down GEMM in passes", partial(_moe, widest, shape=(4, 528, 16), tokens=4101, top_k=4)
    yield OVERRUN, _overrun


def _digest(call: Call) -> str:
    result, digest = call(), hashlib.sha256()
    for tensor in result if isinstance(result, tuple) else (result,):
        if tensor is not None:
            digest.update(tensor.cpu().view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()[:12]


def _build(make: Callable[[], Call], path: Path, name: str) -> dict[str, Any]:
    torch.manual_seed(0)
    torch.save(call := make(), path)
    if name == OVERRUN:
        return {}
    activity = torch.profiler.ProfilerActivity.CUDA if k.ON_GPU else torch.profiler.ProfilerActivity.CPU
    with torch.profiler.profile(activities=[activity]) as profile:
        digest = _digest(call)
    return {"digest": digest, "kernels": sorted({e.name for e in profile.events() if e.name.isidentifier()})}


def main(step: str, folder: Path, part: int, parts: int) -> None:
    """The step is "build", "overrun" or a tool. A line of JSON is printed before each case, and one after."""
    scratch.cut, cases = _apart, list(enumerate(_cases()))
    if step != "build":
        cases = cases[-1:] if step == "overrun" else cases[:-1]
    # A tile's cases share their compiled code, so one process takes them all.
    tiles = list(dict.fromkeys(name.partition(")")[0] for _, (name, _) in cases))
    cases = [case for case in cases if tiles.index(case[1][0].partition(")")[0]) % parts == part]
    for number, (name, make) in cases:
        print(json.dumps({"starting": name}), flush=True)
        path = folder / f"{number}.pt"
        try:
            if step == "build":
                result = _build(make, path, name)
            else:
                result = {"digest": _digest(torch.load(path, weights_only=False))}  # our own file
        except Exception as error:
            traceback.print_exc()
            result = {"error": repr(error)[:300]}
        print(json.dumps({"case": name} | result), flush=True)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]), int(sys.argv[4]))
