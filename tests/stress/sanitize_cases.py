"""A launch of every kernel at small ragged shapes, for `sanitize`."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tests.support import kernels as k
from vllm_w4a8.kernels import backends, ops, reference
from vllm_w4a8.kernels.backends import GpuBackend
from vllm_w4a8.kernels.gemm import dense
from vllm_w4a8.kernels.moe import (
    Activation,
    Adapter,
    Epilogue,
    RouterLogits,
    Routing,
    Scoring,
    SharedOutput,
    TopK,
    pipeline,
)
from vllm_w4a8.kernels.quant_types import FP4, INT4, Element
from vllm_w4a8.kernels.runtime.device import capability, shared_bytes
from vllm_w4a8.kernels.triton import gptq, norm_quant
from vllm_w4a8.kernels.tuning.plans import Plan
from vllm_w4a8.kernels.tuning.tiles import Tile
from vllm_w4a8.kernels.weights import InputMap

Call = Callable[[], Any]  # returns tensors
Cases = Iterator[tuple[str, Callable[[], Call]]]
_ROUTERS = {  # the experts, the logits' type, the scoring, and the bias's type
    "biased sigmoid groups": (40, torch.float32, Scoring("sigmoid", 4, 2, 2.5), torch.float32),
    "softmax groups": (160, torch.bfloat16, Scoring("softmax", 8, 3, 16.0), None),
    "biased sqrtsoftplus": (72, torch.float32, Scoring("sqrtsoftplus", scale=1.5), torch.bfloat16),
}


def _random(*shape: int, dtype: torch.dtype = k.MODEL) -> Tensor:
    return torch.randn(shape, device=k.DEVICE).to(dtype)


def _positive(*shape: int, size: float = 1.0) -> Tensor:
    return (torch.rand(shape, device=k.DEVICE) + 1) * size


def _order(count: int, width: int, padding: int) -> Tensor:
    return (_random(count, width, dtype=torch.float32).argsort(-1) - padding).clamp(min=-1).int()


def _run_moe(
    x: Tensor, weights: Any, routing: Routing, plan: Plan | None, **given: Any
) -> tuple[Tensor, ...]:
    out, scale = x.new_empty(len(x), weights[1].format.n), None
    if given.pop("hoisted", False):
        if "shared" in given:
            given["shared"] = replace(given["shared"], unquantized=x)
        x, scale = ops.quantize(x, weights[0].format.activation.element.dtype, given.pop("input_scale", None))
    outputs = [out]
    if norm := given.pop("norm", None):
        given["norm"], outputs = ops.new_norm(out, *norm)
    call = k.moe_call(x, weights, routing, out, x_scale=scale, **given)
    if plan is None:
        hidden = out.new_empty(len(x) * routing.shape[1], weights[1].format.k)
        backends.on_gpu(weights[0].format).decode.run(call, hidden)
    else:
        pipeline.run(call, plan)
    return tuple(outputs)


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
    scoring: Scoring | None = None,
    choice_bias: torch.dtype | None = None,
    shared: torch.dtype | None = None,
    norm: torch.dtype | None = None,
) -> Call:
    """`route` is the type of the ids, some of which name no expert, or of the logits.

    `shared` is that of a shared expert's weights, and `norm` that of the next norm's output, which has
    groups of 128 where they fit.
    """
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
        if scoring:
            routing = replace(routing, scoring=scoring, bias=choice_bias and _positive(known).to(choice_bias))
        elif route == torch.float32:
            routing = replace(routing, expert_scales=_positive(known).to(k.MODEL))
    else:
        ids = reference.top_k(RouterLogits(_random(tokens, known), top_k, True)).ids.to(route).contiguous()
        ids[::5, -1], ids[3::7, 0] = -1, known
        routing = TopK(ids, _positive(tokens, top_k))
    if shared:
        gate = _random(1, hidden) / hidden**0.5 if tokens % 2 else None
        given["shared"] = k.random_shared_expert(hidden, 176, shared, gate=gate)
    elif mapped and tiled:
        given["shared_output"] = SharedOutput(values=_random(tokens, hidden), gates=_random(tokens, 1))
    if mapped:
        given["expert_map"] = _order(1, known, 2)[0]
    if static:
        size = 5 / Element.of(dtype).largest
        given |= dict(input_scale=_positive(1, size=size), down_input_scale=_positive(count, size=size))
    if norm:
        inputs = _random(tokens, hidden), _random(hidden), 1e-6, biased
        scales = (given["input_scale"], False, None) if static else (None, True, _positive(1, hidden))
        blocks = (None, False, None, 128) if hidden % 128 == 0 else None
        given["norm"] = inputs if norm == k.MODEL else (*inputs, norm, *(blocks or scales))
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
    group: int | str = 128,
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


def _unquantized_norm(width: int, added: bool) -> Call:
    residual = _random(5, width) if added else None
    return partial(ops.rms_norm, _random(5, width), residual, _random(width), 1e-6, added)


def _router(dtype: torch.dtype, width: int, static: bool) -> Call:
    residual, scale = (None, _positive(1, size=0.03)) if static else (_random(5, width), None)
    norm = _random(5, width), residual, _random(width), 1e-6, static, dtype
    router, bias = (_random(13, width), _random(13)) if static else (_random(13, width).float(), None)
    return partial(ops.rms_norm_route, *norm, router, scale, router_bias=bias)


def _biased_router(dtype: torch.dtype) -> Call:
    norm = _random(5, 2897), _random(5, 2897), _random(2897), 1e-6, False, k.INT8
    router, bias = _random(13, 2897, dtype=dtype), _random(13, dtype=dtype)
    return partial(ops.rms_norm_route, *norm, router, router_bias=bias, logits_dtype=torch.float32)


def _norm_in_blocks() -> Call:
    return partial(ops.rms_norm_quant_blocks, _random(5, 384), _random(5, 384), _random(384), 1e-6, False)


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
    return partial(ops.gemv, *inputs, values, _positive(4496, 1, size=1e-3), _random(4496), k.MODEL)


def _float_gemv(tokens: int) -> Call:
    return partial(ops.gemv, _random(tokens, 1040), None, _random(4496, 1040), None, _random(4496), k.MODEL)


def overrun() -> Call:
    """Five rows go into room for four, which memcheck must report."""
    q = _random(4, 40, dtype=k.INT8)
    return partial(norm_quant.quantize_rows, _random(5, 40), q=q, scales=_positive(5))


def _tiled_cases(backend: GpuBackend, dtypes: list[torch.dtype]) -> Cases:
    """The tallest tiles come first, since they take longest to compile."""
    for index, tile in reversed(list(enumerate(backend.tiles))):
        group, other = (32, 64, 128)[index % 3], dtypes[-1]
        yield f"{tile} experts", partial(_moe, tile, group=64)
        yield f"{tile} bias", partial(_dense, tile)
        yield f"{tile} other experts", partial(_moe, tile, other, group, static=bool(index % 2))
        yield f"{tile} other bias", partial(_dense, tile, other, group if other == k.FP8 else 32)
        fp4, dtype = ("mxfp4", "nvfp4")[index % 2], dtypes[index // 2 % len(dtypes)]
        biased = partial(_moe, tile, dtype, fp4, activation=k.RELU2 if index % 3 else k.OAI, biased=True)
        yield f"{tile} {fp4} biased experts", biased
        yield f"{tile} static experts", partial(_moe, tile, group=64, static=True)
    tile = backend.tiles[0]
    thin = partial(_moe, tile, shape=(40, 48, 16))
    yield "int8/32 float16", partial(_dense, tile, group=32, model=torch.float16)
    yield "64-bit ids, mapped", partial(thin, route=torch.int64, mapped=True)
    yield "sort in several blocks", partial(thin, tokens=701, top_k=6)
    yield "896 experts", partial(_moe, tile, shape=(896, 16, 16), tokens=5, top_k=22)
    yield "sum and norm", partial(_moe, tile, norm=k.INT8, mapped=True)
    yield "sum and static norm", partial(thin, norm=dtypes[-1], static=True)
    yield "sum and norm in blocks", partial(_moe, tile, shape=(3, 384, 16), norm=dtypes[-1])
    yield "sum and unquantized norm", partial(_moe, tile, shape=(3, 2064, 16), norm=k.MODEL, biased=True)
    yield "full epilogue", partial(_epilogue, tile, k.INT8, Activation(alpha=1.7, beta=1.0, limit=7.0), True)
    yield "static epilogue", partial(_epilogue, tile, dtypes[-1], k.RELU2, False)


def _large_cases(backend: GpuBackend) -> Cases:
    small, widest = backend.tiles[0], backend.tiles[-1]
    yield "many tiles a block", partial(_dense, small, shape=(2064, 144), tokens=403)
    yield "groups of tiles", partial(_dense, small, shape=(4112, 4112), tokens=19)
    if backend is backends.HOPPER:
        yield "claimed tiles", partial(_moe, backend.tiles[2], shape=(90, 528, 144), tokens=70, top_k=4)
        yield "down GEMM in passes", partial(_moe, widest, shape=(4, 528, 16), tokens=4101, top_k=4)
    if backend is not backends.TRITON:
        dropping = partial(_moe, widest, shape=(4, 1088, 16), tokens=503, top_k=4)
        yield "terms dropped from L2", dropping
        yield "terms dropped from L2 by the norm", partial(dropping, norm=k.INT8)


def _cuda_cases(dtypes: list[torch.dtype]) -> Cases:
    """Routing, the decode kernels and the GEMV, which every CUDA back end shares."""
    tile = k.AMPERE_TILES[0]
    thin = partial(_moe, tile, shape=(40, 48, 16), top_k=6)
    for dtype in torch.bfloat16, torch.float16, torch.float32:
        for tokens in 1, 32, 33, 200:
            case = partial(thin, tokens=tokens, route=dtype, mapped=tokens % 2 == 0)
            yield f"top-k of {tokens} {dtype} rows", case
    yield "counted sort", partial(thin, tokens=2900, route=k.MODEL, mapped=True)
    yield "top-k of 32", partial(thin, tokens=9, top_k=32, route=torch.float32)
    for name, (experts, dtype, scoring, bias) in _ROUTERS.items():
        scored = partial(thin, shape=(experts, 48, 16), route=dtype, scoring=scoring, choice_bias=bias)
        for tokens in 1, 33:
            yield f"{name} of {tokens} rows", partial(scored, tokens=tokens)
        yield f"decode from {name}", partial(scored, tokens=2, tiled=False)
    few = partial(_moe, tile, shape=(16, 1040, 400), tiled=False)
    for dtype, group in (k.INT8, 128), (dtypes[-1], 32), (k.INT8, 64):
        for tokens in 1, 2, 11:
            name, some = f"decode {dtype}/{group}, {tokens} tokens", partial(few, dtype, group, tokens=tokens)
            yield f"{name} from logits", partial(some, top_k=6, route=k.MODEL, hoisted=tokens > 1)
            static = partial(some, route=torch.int64, mapped=True, hoisted=tokens == 2, static=True)
            yield f"{name}, static", static
    for fp4, activation in ("mxfp4", k.OAI), ("nvfp4", k.RELU2):
        yield f"decode {fp4}, biased", partial(few, group=fp4, activation=activation, biased=True, tokens=6)
    most = 8 if shared_bytes(capability(k.DEVICE)) > 2**17 else 4  # tokens that fit with a shared expert
    for dtype, shared in (k.INT8, k.MODEL), *zip(dtypes, dtypes, strict=True):
        for tokens in 1, 3, most:
            fused = partial(few, dtype, 64, shared=shared, hoisted=shared == dtype or tokens > 1)
            routing = dict(top_k=6, route=k.MODEL) if tokens != 3 else dict(mapped=True)
            yield f"decode {tokens} tokens, shared {shared}", partial(fused, tokens=tokens, **routing)
    for tokens, hoisted in (1, False), (2, True), (3, True), (7, False):
        yield f"GEMV of {tokens} tokens", partial(_gemv, tokens, hoisted)
    for tokens in 1, 3:
        yield f"16-bit GEMV of {tokens} tokens", partial(_float_gemv, tokens)


def _triton_cases(dtypes: list[torch.dtype]) -> Cases:
    """What only Triton has."""
    tile = k.TRITON_TILES[0]
    for dtype in dtypes:
        yield f"exact scales {dtype}", partial(_dense, tile, dtype, 32, (33, 171), uneven=True)
        yield f"gathered rows {dtype}", partial(_gather, dtype)
        yield f"norm {dtype}", partial(_norm, dtype, 2897, False)
        yield f"static norm {dtype}", partial(_norm, dtype, 40, True)
        yield f"norm and router {dtype}", partial(_router, dtype, 2897, False)
        yield f"static norm and router {dtype}", partial(_router, dtype, 40, True)
    for width, added in (2897, True), (40, False):
        yield f"unquantized norm of {width}", partial(_unquantized_norm, width, added)
    for dtype in k.MODEL, torch.float32:
        yield f"norm and biased router in {dtype}", partial(_biased_router, dtype)
    for fp4 in k.FP4_TYPES:
        yield f"exact scales {fp4}", partial(_dense, tile, k.INT8, fp4, (33, 171), uneven=True)
    if k.FP8 in dtypes:
        yield "norm in blocks", _norm_in_blocks
    yield "odd experts", partial(_moe, tile, shape=(5, 72, 29), top_k=3)
    yield "gptq int4", partial(_columns, 0, 32, INT4)
    yield "gptq fp4, last block", partial(_columns, 32, 13, FP4)


def cases_of(names: list[str]) -> Cases:
    dtypes = [k.INT8] if 0 < capability(k.DEVICE) < 89 else [k.INT8, k.FP8]
    chosen = [backends.ON_GPU[name] for name in names]
    others = {"triton": _triton_cases, "ampere": _cuda_cases}
    parts = [(each.name, _large_cases(each)) for each in chosen if k.ON_GPU]  # the slowest under a tool
    parts += [(each.name, _tiled_cases(each, dtypes)) for each in chosen]
    parts += [(name, cases(dtypes)) for name, cases in others.items() if name in names]
    return ((f"{backend}: {name}", make) for backend, cases in parts for name, make in cases)
