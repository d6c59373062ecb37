"""Drawn shapes, routings, scales and types: the kernels against their references, and the layout's inverse.

Every run draws the same examples. A GPU takes more and larger ones than Triton's interpreter.
"""

from dataclasses import replace

import torch
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from tests.support import kernels as k
from vllm_w4a8.kernels import backends, ops, reference
from vllm_w4a8.kernels.gemm import dense
from vllm_w4a8.kernels.moe import RouterLogits, TopK, pipeline
from vllm_w4a8.kernels.quant_types import Element
from vllm_w4a8.kernels.runtime.device import capability
from vllm_w4a8.kernels.tuning.plans import Plan, candidates
from vllm_w4a8.kernels.weights import pack, unpack_nibbles

HAS_FP8 = not 0 < capability(k.DEVICE) < 89
DTYPES = st.sampled_from([k.INT8, k.FP8] if HAS_FP8 else [k.INT8])
MODELS = st.sampled_from([torch.bfloat16, torch.float16] if k.ON_GPU else [k.MODEL])
GROUPS = st.sampled_from([32, 64, 128, 96, 256, 2**14])  # the last is one scale for each channel
MOST_SIZE, MOST_TOKENS, MOST_EXPERTS = (1600, 700, 40) if k.ON_GPU else (160, 18, 3)


def examples(on_cpu, on_gpu):
    """On a GPU each new shape compiles, which makes shrinking too slow."""
    return settings(
        max_examples=on_gpu if k.ON_GPU else on_cpu,
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.generate] if k.ON_GPU else [Phase.generate, Phase.shrink],
        suppress_health_check=list(HealthCheck),
    )


def seed(draw):
    torch.manual_seed(draw(st.integers(0, 2**16), label="seed"))


def sizes(backend, most=MOST_SIZE):
    return st.integers(1, most // 16).map(lambda n: 16 * n) if backend != "triton" else st.integers(1, most)


def weight(draw, *shape, powers=(0,)):
    """With or without zero points, and its scales times some power of two."""
    made = k.random_weight(
        *shape, group=draw(GROUPS, label="group"), zeros=draw(st.booleans(), label="zeros")
    )
    return replace(made, scales=made.scales * 2.0 ** draw(st.sampled_from(powers), label="power"))


def rows(draw, tokens, width, model):
    """Of sizes up to 1,000 times apart, and perhaps one of zeros."""
    x = torch.randn(tokens, width, device=k.DEVICE) * 2 ** (1 - 10 * torch.rand(tokens, 1, device=k.DEVICE))
    if tokens > 1 and draw(st.booleans(), label="a zero row"):
        x[tokens // 2] = 0
    return x.to(model)


@examples(60, 100)
@given(data=st.data())
def test_the_layout_keeps_every_code_zero_point_and_scale(data):
    draw = data.draw
    seed(draw)
    backend, dtype = draw(st.sampled_from(["triton", "hopper"])), draw(DTYPES)
    gated, count = draw(st.booleans(), label="gated"), draw(st.integers(1, 3), label="experts")
    height, width = draw(sizes(backend, 200)) * (1 + gated), draw(sizes(backend, 600))
    source = weight(draw, count, height, width, powers=(-60, 0, 30))
    if backend == "triton" and draw(st.booleans(), label="uneven"):
        source.scales[..., 1:] /= 300
    packed, plain = (
        ops.prepare(source, k.per_token(dtype), backend=kernels, gated=gated)
        for kernels in (backend, "reference")
    )
    form, order = packed.format, pack.row_order(packed.format, k.DEVICE)
    layout = form, backends.on_gpu(form).interleaved
    codes, words = pack.unpack_codes(packed.values, *layout), pack.unpack_group_scales(packed.group_scales)
    assert torch.equal(pack.pack_codes(codes, *layout), packed.values)
    assert torch.equal(pack.pack_group_scales(words, form.scale_words), packed.group_scales)

    places = order.argsort()[-height:]  # of the canonical rows; padding sorts first
    assert order[places].tolist() == list(range(height)) and not packed.channel_scales[:, order < 0].any()
    codes, words = codes[:, places], words[:, places].repeat_interleave(form.group_size, -1)
    assert torch.equal(codes[..., :width], unpack_nibbles(source.codes, width))
    steps = codes.int() - (words & 15)
    assert not steps[..., width:].any()
    if form.exact:
        assert torch.equal((steps * (words & ~15).view(torch.float32))[..., :width], source.dequantize())
    else:
        folded = (steps * (words >> 4) / 16)[..., :width]
        folded = (folded + 0.5).floor() if dtype == k.INT8 else folded.to(dtype).float()
        assert torch.equal(folded, plain.values.float())
        assert torch.equal(packed.channel_scales[:, places], plain.channel_scales)


@examples(25, 25)
@given(data=st.data())
def test_the_norm_quantizes_what_the_reference_does(data):
    draw = data.draw
    seed(draw)
    tokens, width = (
        draw(st.integers(1, MOST_TOKENS), label="tokens"),
        draw(st.integers(1, 9000), label="width"),
    )
    dtype, model = draw(DTYPES), draw(MODELS)
    x, residual = rows(draw, tokens, width + draw(st.integers(0, 9), label="gap"), model)[:, :width], None
    if draw(st.booleans(), label="residual"):
        residual = rows(draw, tokens, width, model)
    static = draw(st.sampled_from([None, 0.005, 0.5]), label="static scale")
    static = static and torch.tensor([static], device=k.DEVICE)
    gains = torch.randn(width, device=k.DEVICE).to(model)
    arguments = (x, residual, gains, 1e-6, draw(st.booleans(), label="zero-centered"), dtype, static)
    q, scale, normed, total = ops.rms_norm_quant(*arguments)
    _, _, expected, expected_total = ops.rms_norm_quant(*arguments, reference=True)
    assert k.worst_row_error(normed, expected) <= 2 * torch.finfo(model).eps
    assert residual is None or torch.equal(total, expected_total)
    expected_q, expected_scale = reference.quantize(normed, dtype, static)
    assert torch.equal(q.float(), expected_q.float()) and torch.equal(scale, expected_scale)


@k.each_backend
@examples(25, 40)
@given(data=st.data())
def test_a_linear_layer_on_any_tile(backend, data):
    draw = data.draw
    seed(draw)
    dtype, model, tokens = draw(DTYPES), draw(MODELS), draw(st.integers(1, MOST_TOKENS), label="tokens")
    height, width = draw(sizes(backend), label="rows"), draw(sizes(backend), label="columns")
    source = weight(draw, height, width, powers=(-60, 0, 30) if model == torch.bfloat16 else (0, 8))
    if backend == "triton" and draw(st.booleans(), label="uneven"):
        source.scales[..., 1:] /= 300
    prepared = k.prepare(source, dtype, backend)
    tile = draw(st.sampled_from(candidates(prepared.format)))
    plan = Plan(16 * draw(st.integers(1, tile.m // 16), label="sixteens of rows"), (tile,))
    static = torch.tensor([0.02], device=k.DEVICE) if draw(st.booleans(), label="static") else None
    q, scale = reference.quantize(rows(draw, tokens, width, model), dtype, static)
    bias = torch.randn(height, device=k.DEVICE).to(model) if draw(st.booleans(), label="bias") else None

    actual = dense.linear(q, scale, prepared, bias, model, plan)
    plain = k.prepare(source, dtype, "reference")
    expected = reference.linear(q, scale, plain, bias, model)
    if dtype == k.INT8 and bias is None:
        assert torch.equal(actual, expected)
    # One rounding of the output, and Hopper's FP8 sums, whose error follows the size of their terms.
    terms = (q.float().abs() * scale) @ source.dequantize().abs().T
    info, share = torch.finfo(model), 1e-6 if dtype == k.INT8 else 2e-3
    allowed = info.eps * expected.float().abs().clamp(min=info.tiny) + share * terms
    assert ((actual.float() - expected.float()).abs() <= allowed).all()


def routing(draw, tokens, known, fused):
    """Even or skewed, from logits or chosen, with padding or with ids that name no expert."""
    top_k = draw(st.integers(1, min(known, 10)), label="top-k")
    skew = draw(st.sampled_from([0, 1, 100]), label="skew") * torch.randn(known, device=k.DEVICE)
    logits = (torch.randn(tokens, known, device=k.DEVICE) + skew).to(k.MODEL)
    padding = torch.rand(tokens, device=k.DEVICE) < 0.2 if draw(st.booleans(), label="padding") else None
    wanted = RouterLogits(logits, top_k, draw(st.booleans(), label="renormalize"), padding)
    if fused and draw(st.booleans(), label="from logits"):
        return wanted
    chosen = reference.top_k(wanted)
    ids = chosen.ids.to(draw(st.sampled_from([torch.int32, torch.int64])))
    for stray in draw(
        st.lists(st.sampled_from([-1, known, 0]), max_size=2), label="strays"
    ):  # 0 makes repeats
        ids = ids.masked_fill(torch.rand(ids.shape, device=k.DEVICE) < 0.15, stray)
    return TopK(ids, chosen.weights).contiguous()


@k.each_backend
@k.each_dtype
@examples(6, 10)
@given(data=st.data())
def test_experts_under_any_routing(backend, dtype, data):
    draw = data.draw
    seed(draw)
    count = draw(st.integers(1, MOST_EXPERTS), label="experts")
    tokens = draw(st.integers(17, MOST_TOKENS) | st.integers(1, 16), label="tokens")
    hidden, width = (
        48 + draw(sizes(backend), label="hidden"),
        48 + draw(sizes(backend, MOST_SIZE // 2), label="width"),
    )
    model = draw(MODELS)
    sources = weight(draw, count, 2 * width, hidden), weight(draw, count, hidden, width, powers=(0, 6))
    prepared, plain = (
        (k.prepare(sources[0], dtype, kernels, True), k.prepare(sources[1], dtype, kernels))
        for kernels in (backend, "reference")
    )
    tiles = tuple(draw(st.sampled_from(candidates(matrix.format))) for matrix in prepared)
    elsewhere = draw(st.sampled_from([0, 0, 1, count]), label="experts on other ranks")
    expert_map = (torch.randperm(count + elsewhere, device=k.DEVICE) - elsewhere).clamp(min=-1).int()
    route = routing(draw, tokens, count + elsewhere, backend != "triton")
    static = draw(st.sampled_from([None, 1, count]), label="static scales")
    static = static and (torch.rand(static, device=k.DEVICE) + 1) * 4 / Element.of(dtype).largest
    x = torch.randn(tokens, hidden, device=k.DEVICE).to(model)

    actual, expected = x * torch.nan, x * torch.nan
    fields = {"expert_map": expert_map if elsewhere else None, "down_input_scale": static}
    call = k.moe_call(
        x, prepared, route, actual, scratch=k.nan_scratch(*route.shape, prepared, model), **fields
    )
    decode = backends.ON_GPU[backend].decode
    if tokens <= 16 and decode and decode.takes(*route.shape, call.formats, k.DEVICE):
        decode.run(call, x.new_empty(tokens * route.shape[1], width))
    else:
        pipeline.run(call, Plan(min(t.m for t in tiles), tiles))
    ops.moe(k.moe_call(x, plain, route, expected, **fields))
    # A sum that differs in its last bits can tip one 8-bit rounding of the intermediate.
    worst, whole = (0.03, 0.005) if dtype == k.INT8 else (0.125, 0.03)
    weighty = expected.float().norm(dim=-1) > 1e-3  # a float16 row near zero has few bits
    assert not actual[~expected.any(-1)].float().abs().gt(1e-6).any()
    assert k.worst_row_error(actual.flatten(), expected.flatten()) < whole
    assert not weighty.any() or k.worst_row_error(actual[weighty], expected[weighty]) < worst
