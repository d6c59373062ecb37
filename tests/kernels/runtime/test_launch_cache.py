"""Replayed launches: the bookkeeping on any machine, and every op's results on a GPU."""

import ctypes
import weakref
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import partial

import pytest
import torch

from tests.support import kernels as k
from vllm_w4a8.kernels import ops, reference
from vllm_w4a8.kernels.moe import (
    Activation,
    Adapter,
    Epilogue,
    MoECall,
    RouterLogits,
    Scoring,
    SharedExpert,
    SharedOutput,
    TopK,
)
from vllm_w4a8.kernels.norm import Norm
from vllm_w4a8.kernels.runtime import launch_cache
from vllm_w4a8.kernels.runtime.device import capability
from vllm_w4a8.kernels.weights import InputMap, KernelWeight


def copy(target, source):
    """A launcher whose kernel runs on the host."""
    size = source.nbytes

    def start(addresses):
        assert addresses[2] == 0
        ctypes.memmove(*addresses[:2], size)

    start([target.data_ptr(), source.data_ptr(), 0])
    launch_cache.note(start, (target, source, None))


def swap_halves(source, target):
    through = launch_cache.temporary(source, (4,), source.dtype)
    copy(through, source[:4])
    copy(target[:4], source[4:])
    copy(target[4:], through)


def aligned(offset=0, dtype=torch.float32):
    room = torch.rand(256).to(dtype)
    return room[-room.data_ptr() % 256 // room.itemsize + offset :][:8]


def repeats(call):
    before = launch_cache.calls["replayed"]
    call()
    return launch_cache.calls["replayed"] > before


def swapped(work=swap_halves, facts=None, source=None):
    """Whether the launches were repeated. Either way the result must be right."""
    source, target = aligned() if source is None else source, aligned(dtype=getattr(source, "dtype", None))
    repeated = repeats(lambda: launch_cache.run(lambda: work(source, target), facts, (source, None, target)))
    assert torch.equal(target, source.roll(4))
    return repeated


def test_only_a_like_call_is_repeated():
    assert [swapped(), swapped(), swapped()] == [False, True, True]
    assert not swapped(facts="other")
    assert not swapped(source=aligned(offset=1))
    assert not swapped(source=aligned(dtype=torch.float64))
    launch_cache.forget()
    assert not swapped()


def test_work_that_reads_a_copy_is_never_repeated():
    def work(source, target):
        swap_halves(source.clone(), target)

    assert not swapped(work) and not swapped(work)


def test_a_call_whose_tensors_overlap_is_not_recorded():
    both = aligned()
    launch_cache.run(lambda: copy(both[:4], both[4:]), None, (both, None, both))
    assert not swapped()


def test_a_call_that_fails_is_not_recorded():
    def work(source, target):
        copy(target, source)
        raise ValueError("midway")

    with pytest.raises(ValueError, match="midway"):
        swapped(work)
    assert not launch_cache.recording() and not swapped()


def test_an_op_within_an_op_is_part_of_its_recording():
    def work(source, target):
        launch_cache.run(lambda: swap_halves(source, target), None, (source, None, target))

    assert [swapped(), swapped(work, "outer"), swapped(work, "outer")] == [False, False, True]


def full_call(routing):
    """Every field is set, but for the adapter."""
    weight = KernelWeight(aligned(), aligned(), aligned(), k.weight_format(2, 64, 128, "triton"))
    tensors = ("x", "x_scale", "out", "expert_map", "input_scale", "down_input_scale", "scratch")
    tensors += ("gate_up_bias", "down_bias")
    shared = ("gate_up", "down", "gate_up_scales", "down_scales", "gate", "unquantized")
    norm = ("residual", "weight", "static_scale", "pre_quant_scale", "q", "scales", "normed", "total")
    return MoECall(
        **{name: aligned() for name in tensors},
        gate_up=weight,
        down=replace(weight, values=aligned(), group_scales=aligned(), channel_scales=aligned()),
        routing=routing,
        input_map=InputMap(aligned(), aligned()),
        activation=Activation(limit=7.0, up_cap=2.0),
        epilogue=Epilogue(down_pre_quant_scale=aligned()),
        shared=SharedExpert(**{name: aligned() for name in shared}),
        shared_output=SharedOutput(values=aligned(), gates=aligned()),
        norm=Norm(**{name: aligned() for name in norm}, eps=1e-6, zero_centered=False, group_size=128),
    )


def others(value, implied=False):
    """Values that differ from this one in a single field, however deep."""
    if isinstance(value, torch.Tensor):
        yield from (None, aligned(offset=1))
        if not implied:
            yield from (value[:4], value.view(torch.int32), value.as_strided((8,), (0,)))
    elif is_dataclass(value):
        for name in (field.name for field in fields(value) if field.name != "adapter"):
            for other in others(getattr(value, name), isinstance(value, KernelWeight)):
                yield replace(value, **{name: other})
    elif isinstance(value, tuple):
        yield value._replace(k=64)
    elif isinstance(value, int | float):
        yield not value if isinstance(value, bool) else value + 1
    else:
        yield {"silu": "gelu", "softmax": "sigmoid", "triton": "hopper", torch.float32: torch.float16}[value]


def key_of(call):
    return tuple(launch_cache.describe(call)[0])


@pytest.mark.parametrize(
    "routing",
    [
        TopK(aligned(), aligned()),
        RouterLogits(aligned(), 2, True, aligned(), bias=aligned(), expert_scales=aligned()),
    ],
    ids=["top-k", "logits"],
)
def test_a_change_to_any_field_of_a_moe_call_changes_its_key(routing):
    call = full_call(routing)
    changed = list(others(call))
    assert len({key_of(one) for one in (call, *changed)}) == 1 + len(changed) > 100
    assert key_of(full_call(routing)) == key_of(call)


def test_a_new_field_needs_no_word_to_the_cache():
    @dataclass
    class Swap:
        source: torch.Tensor
        target: torch.Tensor
        option: object = None

    def replayed(option):
        call = Swap(aligned(), aligned(), option)
        result = repeats(lambda: launch_cache.run_described(lambda c: swap_halves(c.source, c.target), call))
        assert torch.equal(call.target, call.source.roll(4))
        return result

    assert [replayed(option) for option in ("softmax", "softmax", "sigmoid")] == [False, True, False]
    assert [replayed(TopK(aligned(), aligned())) for _ in range(2)] == [False, True]
    for unknown in [aligned()], Adapter(aligned(), torch.clone):
        assert not replayed(unknown) and not replayed(unknown)


def check_repeat(make_call):
    """`make_call` draws new tensors. A repeat on them must equal a first call, and keep none alive."""
    earlier = [make_call() for _ in range(2)]  # a layer's very first call also loads, and is not kept
    results = [call() for call in earlier]
    call, got = make_call(), []
    assert repeats(lambda: got.extend(call()))
    launch_cache.forget()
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
@pytest.mark.parametrize("kind", ["hoisted", "unquantized", "static", "mapped", "biased", "epilogue"])
def test_experts(backend, dtype, tokens, kind):
    def make_call():
        layer, x, given = k.Layer(backend, dtype, count=8), k.random(tokens, 256), {}
        weights, scale, routing = layer.weights, None, RouterLogits(k.random(tokens, 8), 2, True)
        if backend == "triton" or kind == "mapped":
            routing = reference.top_k(routing).contiguous()
        if kind == "hoisted":
            x, scale = reference.quantize(x, dtype)
            given = {"scratch": k.nan_scratch(tokens, 2, weights)}
        elif kind == "static":
            scales = (torch.rand(n, device=k.DEVICE) * 0.03 + 0.03 for n in (1, 8))
            given = dict(zip(("input_scale", "down_input_scale"), scales, strict=True))
        elif kind == "mapped":
            order = torch.rand(8, 256, device=k.DEVICE).argsort().int()
            given = {"input_map": InputMap(order), "expert_map": torch.randperm(8, device=k.DEVICE).int() - 1}
        elif kind != "unquantized":
            given = dict(
                activation=Activation("gelu"), gate_up_bias=k.random(8, 160), down_bias=k.random(8, 256)
            )
        if kind == "epilogue":
            weights = k.prepare(k.random_weight(8, 160, 256), dtype, backend), weights[1]
            given["epilogue"] = Epilogue()

        def call():
            out = torch.full((tokens, 256), torch.nan, dtype=k.MODEL, device=k.DEVICE)
            ops.moe(k.moe_call(x, weights, routing, out, x_scale=scale, **given))
            return (out,)

        return call

    check_repeat(make_call)


@pytest.mark.gpu
@k.each_backend
def test_what_is_no_tensor_tells_calls_apart(backend):
    layer, x, logits = k.Layer(backend, count=8), k.random(20, 256), k.random(20, 8)
    weights = k.random_weight(8, 160, 256), k.random_weight(8, 256, 80)
    chosen, gelu = (
        reference.top_k(RouterLogits(logits, 2, True)).contiguous(),
        dict(activation=Activation("gelu"), epilogue=Epilogue()),
    )
    cases = [
        (chosen, gelu | other)
        for other in ({}, dict(activation=k.SILU), dict(epilogue=Epilogue(weight_on_input=True)))
    ]
    if backend != "triton":
        cases += [(RouterLogits(logits, *rest), gelu) for rest in ((2, True), (2, False), (3, True))]
    if backend == "ampere":
        cases += [(RouterLogits(logits, 2, True, scoring=Scoring(scale=n)), gelu) for n in (2.0, 3.0)]
    ours, theirs = ([k.prepare(w, layer.dtype, name) for w in weights] for name in (backend, "reference"))
    for routing, given in 3 * cases:
        out, expected = torch.empty(2, *x.shape, dtype=k.MODEL, device=k.DEVICE)
        ops.moe(k.moe_call(x, ours, routing, out, **given))
        ops.moe(k.moe_call(x, theirs, routing, expected, **given))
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
    layer = k.Layer("hopper" if capability(k.DEVICE) == 90 else "triton", count=8)
    q, scale, routing = layer.inputs(40)
    for _ in range(3):
        layer.run(q, scale, routing)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        outs = [layer.run(q, scale, routing) for _ in range(3)]
    scale *= 2
    graph.replay()
    expected = layer.check(q, scale, routing)
    assert all(torch.equal(out, expected) for out in outs)
