"""Repeated launches: the bookkeeping on any machine, and every op's results on a GPU."""

import ctypes
import weakref
from dataclasses import replace
from functools import partial

import pytest
import torch

from tests.kernels.test_moe import Layer
from tests.support import kernels as k
from vllm_w4a8.kernels import ops, plans, reference, replay
from vllm_w4a8.kernels.routing import Logits
from vllm_w4a8.kernels.variants import Activation, InputMap, Variant


def copy(target, source):
    """A launcher whose kernel runs on the host."""
    size = source.nbytes

    def start(addresses):
        assert addresses[2] == 0
        ctypes.memmove(*addresses[:2], size)

    start([target.data_ptr(), source.data_ptr(), 0])
    replay.note(start, (target, source, None))


def swap_halves(source, target):
    through = replay.temporary(source, (4,), source.dtype)
    copy(through, source[:4])
    copy(target[:4], source[4:])
    copy(target[4:], through)


def aligned(offset=0, dtype=torch.float32):
    room = torch.rand(256).to(dtype)
    return room[-room.data_ptr() % 256 // room.itemsize + offset :][:8]


def repeats(call):
    before = replay.calls["repeated"]
    call()
    return replay.calls["repeated"] > before


def swapped(work=swap_halves, facts=None, source=None):
    """Whether the launches were repeated. Either way the result must be right."""
    source, target = aligned() if source is None else source, aligned(dtype=getattr(source, "dtype", None))
    repeated = repeats(lambda: replay.run(lambda: work(source, target), facts, (source, None, target)))
    assert torch.equal(target, source.roll(4))
    return repeated


def test_only_a_like_call_is_repeated():
    assert [swapped(), swapped(), swapped()] == [False, True, True]
    assert not swapped(facts="other")
    assert not swapped(source=aligned(offset=1))
    assert not swapped(source=aligned(dtype=torch.float64))
    replay.forget()
    assert not swapped()


def test_work_that_reads_a_copy_is_never_repeated():
    def work(source, target):
        swap_halves(source.clone(), target)

    assert not swapped(work) and not swapped(work)


def test_a_call_whose_tensors_overlap_is_not_recorded():
    both = aligned()
    replay.run(lambda: copy(both[:4], both[4:]), None, (both, None, both))
    assert not swapped()


def test_a_call_that_fails_is_not_recorded():
    def work(source, target):
        copy(target, source)
        raise ValueError("midway")

    with pytest.raises(ValueError, match="midway"):
        swapped(work)
    assert not replay.recording() and not swapped()


def test_an_op_within_an_op_is_part_of_its_recording():
    def work(source, target):
        replay.run(lambda: swap_halves(source, target), None, (source, None, target))

    assert [swapped(), swapped(work, "outer"), swapped(work, "outer")] == [False, False, True]


def test_a_change_of_plans_forgets(monkeypatch):
    monkeypatch.setattr(plans, "_splits_k", True)  # so that it is put back
    swapped()
    plans.forbid_split_k()
    assert not swapped()


def check_repeat(make_call):
    """`make_call` draws new tensors. A repeat on them must equal a first call, and keep none alive."""
    earlier = [make_call() for _ in range(2)]  # a layer's very first call also loads, and is not kept
    results = [call() for call in earlier]
    call, got = make_call(), []
    assert repeats(lambda: got.extend(call()))
    replay.forget()
    for repeated, first in zip(got, call(), strict=True):
        assert first is None or torch.equal(repeated.float(), first.float())
    call_again, watched = make_call(), weakref.ref(results[-1][0])
    call_again()
    del earlier, results
    assert watched() is None


@pytest.mark.gpu
@k.each_backend
@k.each_dtype
@pytest.mark.parametrize("tokens", [1, 20, 300])
@pytest.mark.parametrize("kind", ["hoisted", "unquantized", "static", "mapped", "variant"])
def test_experts(backend, dtype, tokens, kind):
    def make_call():
        layer, x, given = Layer(backend, dtype, count=8), k.random(tokens, 256), {}
        weights, scale, routing = layer.weights, None, Logits(k.random(tokens, 8), 2, True)
        if backend == "triton" or kind == "mapped":
            routing = reference.choose(routing).plain()
        if kind == "hoisted":
            x, scale = reference.quantize(x, dtype)
            size = ops.moe_scratch_bytes(tokens, 2, *weights, k.MODEL)
            given = {"scratch": torch.full((size,), 255, dtype=torch.uint8, device=k.DEVICE)}
        elif kind == "static":
            scales = (torch.rand(n, device=k.DEVICE) * 0.03 + 0.03 for n in (1, 8))
            given = dict(zip(("input_scale", "down_input_scale"), scales, strict=True))
        elif kind == "mapped":
            order = torch.rand(8, 256, device=k.DEVICE).argsort().int()
            given = {"inputs": InputMap(order), "expert_map": torch.randperm(8, device=k.DEVICE).int() - 1}
        elif kind == "variant":
            weights = k.prepare(k.random_weight(8, 160, 256), dtype, backend), weights[1]
            given = {"variant": Variant(Activation("gelu"), k.random(8, 160), k.random(8, 256))}

        def call():
            out = torch.full((tokens, 256), torch.nan, dtype=k.MODEL, device=k.DEVICE)
            ops.moe(x, scale, *weights, routing, out, **given)
            return (out,)

        return call

    check_repeat(make_call)


@pytest.mark.gpu
@k.each_backend
def test_what_is_no_tensor_tells_calls_apart(backend):
    layer, x, logits = Layer(backend, count=8), k.random(20, 256), k.random(20, 8)
    weights = k.random_weight(8, 160, 256), k.random_weight(8, 256, 80)
    chosen, gelu = reference.choose(Logits(logits, 2, True)).plain(), Variant(Activation("gelu"))
    cases = [(chosen, variant) for variant in (gelu, Variant(), replace(gelu, weight_on_input=True))]
    if backend == "hopper":
        cases += [(Logits(logits, *rest), gelu) for rest in ((2, True), (2, False), (3, True))]
    ours, theirs = ([k.prepare(w, layer.dtype, name) for w in weights] for name in (backend, "reference"))
    for routing, variant in 3 * cases:
        out, expected = torch.empty(2, *x.shape, dtype=k.MODEL, device=k.DEVICE)
        ops.moe(x, None, *ours, routing, out, variant=variant)
        ops.moe(x, None, *theirs, routing, expected, variant=variant)
        assert k.worst_row_error(out, expected) < 0.02


@pytest.mark.gpu
@k.each_backend
@pytest.mark.parametrize("tokens", [1, 300])
def test_linear(backend, tokens):
    def make_call():
        weight, bias = k.prepare(k.random_weight(192, 256), k.INT8, backend), k.random(192)
        q, scale = k.random_rows(tokens, 256, k.INT8)
        return lambda: (ops.linear(q, scale, weight, bias, k.MODEL),)

    check_repeat(make_call)


@pytest.mark.gpu
@k.each_dtype
@pytest.mark.parametrize("routes", [False, True])
def test_norm(dtype, routes):
    def make_call():
        norm = k.random(5, 512)[:, :256], k.random(5, 256), k.random(256), 1e-6, False, dtype
        return (
            partial(ops.rms_norm_route, *norm, k.random(8, 256))
            if routes
            else partial(ops.rms_norm_quant, *norm)
        )

    check_repeat(make_call)


@pytest.mark.gpu
def test_a_repeat_goes_to_the_current_stream():
    """A launch on any other stream would be left out of the graph."""
    layer = Layer("hopper" if k.capability(k.DEVICE) == 90 else "triton", count=8)
    q, scale, routing = layer.inputs(40)
    for _ in range(3):
        layer.run(q, scale, routing)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        outs = [layer.run(q, scale, routing) for _ in range(3)]
    scale *= 2
    graph.replay()
    expected = layer.check(q, scale, routing)
    assert all(torch.equal(out, expected) for out in outs)
