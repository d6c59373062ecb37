"""The two decode kernels, against the reference and against the tiled kernels."""

from dataclasses import replace

import pytest
import torch

from tests.support import kernels as k
from vllm_w4a8.kernels import backends, ops
from vllm_w4a8.kernels.cuda import moe_decode
from vllm_w4a8.kernels.moe import RouterLogits, Scoring, TopK, pipeline
from vllm_w4a8.kernels.tuning import sm90
from vllm_w4a8.kernels.tuning.plans import Plan


def check(layer, x, scale, routing, expert_map=None, down_scale=None):
    out, tiled, expected = torch.full((3, len(x), layer.hidden), torch.nan, dtype=k.MODEL, device=k.DEVICE)
    hidden = out.new_full((len(x) * routing.shape[1], layer.weights[1].format.k), torch.nan)
    scales = {
        "input_scale" if x.dtype == k.MODEL else "x_scale": scale,
    } | layer.fields
    scales["down_input_scale"] = None if "down_bias" in scales else down_scale
    call = k.moe_call(x, layer.weights, routing, out, expert_map=expert_map, **scales)
    backend = backends.on_gpu(call.gate_up.format)
    backend.decode.run(call, hidden)
    pipeline.run(replace(call, out=tiled), Plan(16, backend.tiles[:1] * 2))
    ops.moe(k.moe_call(x, layer.references, routing, expected, expert_map=expert_map, **scales))
    assert k.worst_row_error(out, expected) < k.TOLERANCES[layer.dtype][0]
    exact = layer.dtype == k.INT8 and (k.ON_GPU or not call.weighs_terms)  # Triton's interpreter has no FMA
    assert not exact or torch.equal(out, tiled)
    return torch.stack((out, expected))


@k.each_cuda_backend
@k.each_dtype
@pytest.mark.parametrize(
    ("count", "hidden", "width", "top_k", "group", "features"),
    [
        (24, 1040, 528, 6, 32, {}),
        (8, 256, 80, 2, 64, {}),
        (300, 2880, 48, 10, 64, {}),
        (3, 4096, 5120, 1, 128, {}),
        (64, 128, 16, 16, 128, {}),
        (128, 2048, 768, 8, 128, {}),
        (32, 2880, 2880, 4, "mxfp4", dict(activation=k.OAI, biased=True)),
        (8, 272, 80, 3, "mxfp4", dict(activation=k.RELU2, biased=True)),
        (16, 2688, 1856, 6, "nvfp4", dict(activation=k.RELU2)),
        (24, 1040, 528, 8, "nvfp4", {}),
    ],
)
def test_any_shape_scale_and_routing(backend, dtype, count, hidden, width, top_k, group, features):
    if hidden * width > 2**15 and not k.ON_GPU:
        pytest.skip("too large to interpret")
    layer = k.Layer(backend, dtype, count, hidden, width, group, **features)
    static = (torch.rand(count + 1, device=k.DEVICE) + 1) * 0.03
    expert_map = (torch.randperm(count + 2, device=k.DEVICE) - 2).clamp(min=-1).int()
    results = []
    for tokens in (1, 3, 11) if k.ON_GPU else (3,):
        x, logits = (torch.randn(tokens, n, device=k.DEVICE).to(k.MODEL) for n in (hidden, count))
        padding = torch.arange(tokens, device=k.DEVICE) == 2
        padded = check(layer, x, None, RouterLogits(logits, top_k, True, padding))
        assert padded[0].any(1).equal(~padding)
        results += padded, check(layer, x, static[:1], RouterLogits(logits, top_k, False), None, static[1:])
        q, scale, chosen = layer.inputs(tokens, top_k)
        results.append(check(layer, q, scale, TopK(chosen.ids - 1, chosen.weights), expert_map))
        results.append(
            check(layer, q, static[:1], TopK(chosen.ids.int() + 1, chosen.weights), None, static[:1])
        )
    # One FP8 row may be an eighth off, but not all of them: of each kind of call, take every row together.
    for kind in range(4):
        assert k.worst_row_error(*torch.cat(results[kind::4], 1).flatten(1)) < 0.05


@pytest.mark.parametrize("backend", [pytest.param("hopper", marks=k.needs_hopper), "ampere"])
def test_a_biased_router_with_groups(backend):
    layer, x, logits = k.Layer(backend, count=8, hidden=80, width=48), k.random(2, 80), k.random(2, 8).float()
    routing = RouterLogits(logits, 3, True, None, Scoring("sigmoid", 4, 2, 2.5), k.random(8).float() / 4)
    assert check(layer, x, None, routing).all(-1).all()


@k.each_cuda_backend
@pytest.mark.parametrize(("tokens", "launches"), [(1, 2), (17, 0)])
def test_which_batches_take_them(monkeypatch, backend, tokens, launches):
    layer, seen, run = k.Layer(backend, count=64), [], moe_decode.MoEDecode._launch
    monkeypatch.setattr(
        moe_decode.MoEDecode, "_launch", lambda *given, **named: seen.append(run(*given, **named))
    )
    layer.check(*layer.inputs(tokens))
    assert len(seen) == launches


@pytest.mark.parametrize(
    ("card", "dtype", "shape", "decodes"),
    [
        ("H100", k.INT8, (128, 2048, 768, 8), {1: True, 4: True, 8: True, 16: False}),
        ("H100", k.INT8, (8, 4096, 14336, 2), {1: True, 4: False, 8: False}),
        ("H100", k.INT8, (512, 2048, 512, 10), {1: True, 4: True, 8: False, 16: False}),
        ("H100", k.INT8, (64, 2048, 1408, 6), {4: True, 8: False}),
        ("H100", k.INT8, (128, 2048, 192, 8), {8: True, 16: True}),
        ("H100", k.FP8, (256, 2048, 512, 8), {1: True, 4: True, 8: False}),
        ("H200", k.INT8, (256, 7168, 256, 8), {4: True, 8: True, 16: True}),
        ("H200", k.INT8, (128, 4096, 1408, 8), {2: True, 4: True, 8: False, 12: False}),
    ],
)
def test_the_rule_agrees_with_measurements(card, dtype, shape, decodes):
    """Where the two paths are within 5%, it may take either."""
    count, hidden, width, top_k = shape
    layer = (
        k.weight_format(count, 2 * width, hidden, "hopper", dtype, gated=True),
        k.weight_format(count, hidden, width, "hopper", dtype),
    )
    assert {n: sm90.decode_is_faster(n, top_k, count, layer, k.CARDS[card]) for n in decodes} == decodes


def test_a_small_card_takes_more_thread_blocks_where_the_sums_would_not_fit():
    target, form = moe_decode.Target.for_card(89), k.weight_format(8, 4096, 7168, "ampere", k.FP8, gated=True)
    grid = moe_decode._grid(target, form, 1, 8, 46, None, down=False)
    assert grid.blocks == 2 * 46 and grid.shared_bytes <= target.shared_bytes
