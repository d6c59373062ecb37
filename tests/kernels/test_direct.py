"""The two kernels for a few tokens, against the reference and against the tiled kernels."""

import pytest
import torch

from tests.kernels.test_moe import TOLERANCES, Layer
from tests.support import kernels as k
from vllm_w4a8.kernels import experts, ops, plans
from vllm_w4a8.kernels.hopper import direct
from vllm_w4a8.kernels.plans import Plan
from vllm_w4a8.kernels.routing import Chosen, Logits
from vllm_w4a8.kernels.weights import WeightFormat

TILED = Plan(16, k.HOPPER_TILES[:1] * 2)


def check(layer, x, scale, routing, expert_map=None, down_scale=None):
    out, tiled, expected = torch.full((3, len(x), layer.hidden), torch.nan, dtype=k.MODEL, device=k.DEVICE)
    hidden = out.new_full((len(x) * routing.shape[1], layer.weights[1].format.columns), torch.nan)
    direct.moe(x, scale, *layer.weights, routing, out, expert_map, down_scale, hidden)
    given, static = (None, scale) if x.dtype == k.MODEL else (scale, None)
    ops.moe(x, given, *layer.references, routing, expected, expert_map, down_scale, None, static)
    experts.moe(x, given, *layer.weights, routing, tiled, expert_map, down_scale, None, static, TILED)
    assert k.worst_row_error(out, expected) < TOLERANCES[layer.dtype][0]
    assert layer.dtype == k.FP8 or torch.equal(out, tiled)
    return out


@k.needs_hopper
@k.each_dtype
@pytest.mark.parametrize(
    ("count", "hidden", "width", "top_k", "group"),
    [
        (24, 1040, 528, 6, 32),
        (8, 256, 80, 2, 64),
        (300, 2880, 48, 10, 64),
        (3, 4096, 5120, 1, 128),
        (64, 128, 16, 16, 128),
        (128, 2048, 768, 8, 128),
    ],
)
def test_any_shape_scale_and_routing(dtype, count, hidden, width, top_k, group):
    layer = Layer("hopper", dtype, count, hidden, width, group)
    static = (torch.rand(count + 1, device=k.DEVICE) + 1) * 0.03
    expert_map = (torch.randperm(count + 2, device=k.DEVICE) - 2).clamp(min=-1).int()
    for tokens in 1, 3, 11:
        x, logits = (torch.randn(tokens, n, device=k.DEVICE).to(k.MODEL) for n in (hidden, count))
        padding = torch.arange(tokens, device=k.DEVICE) == 2
        assert check(layer, x, None, Logits(logits, top_k, True, padding)).any(1).equal(~padding)
        check(layer, x, static[:1], Logits(logits, top_k, False), None, static[1:])
        q, scale, chosen = layer.inputs(tokens, top_k)
        check(layer, q, scale, Chosen(chosen.ids - 1, chosen.weights), expert_map)
        check(layer, q, static[:1], Chosen(chosen.ids.int() + 1, chosen.weights), None, static[:1])


@k.needs_hopper
@pytest.mark.parametrize(("tokens", "launches"), [(1, 2), (17, 0)])
def test_which_batches_take_them(monkeypatch, tokens, launches):
    layer, seen, run = Layer("hopper", count=64), [], direct._run
    monkeypatch.setattr(direct, "_run", lambda *arguments: seen.append(run(*arguments)))
    layer.check(*layer.inputs(tokens))
    assert len(seen) == launches


@pytest.mark.parametrize(
    ("dtype", "count", "hidden", "width", "top_k", "most"),
    [(k.INT8, 128, 2048, 768, 8, 8), (k.INT8, 8, 4096, 14336, 2, 2), (k.FP8, 256, 2048, 512, 8, 4)],
)
def test_the_rule_agrees_with_measurements_on_an_h100(monkeypatch, dtype, count, hidden, width, top_k, most):
    monkeypatch.setattr(plans, "multiprocessors", lambda device: 132)
    monkeypatch.setattr(plans, "bytes_per_microsecond", lambda device: 3.35e6)
    shapes = (2 * width, hidden, 128, dtype, True), (hidden, width, 128, dtype, False)
    layer = tuple(WeightFormat(count, *shape, "hopper", False, 0.0) for shape in shapes)
    taken = [plans.prefers_direct.__wrapped__(n, top_k, count, layer, k.DEVICE) for n in (1, most, 2 * most)]
    assert taken == [True, True, False]
