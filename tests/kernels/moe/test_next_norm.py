"""The experts' sum with the next layer's norm in it, against the two launches."""

from dataclasses import replace

import pytest
import torch
import triton

from tests.support import kernels as k
from vllm_w4a8.kernels import backends, ops
from vllm_w4a8.kernels.moe import SharedOutput
from vllm_w4a8.kernels.runtime import launch_cache

TOKENS = 21  # too many for the decode kernels
NORMS = {
    "floats": dict(),
    "floats-zero-centered": dict(zero_centered=True),
    "int8": dict(dtype=k.INT8, keep_normed=False),
    "int8-scaled-and-kept": dict(dtype=k.INT8, scaled=True),
    "int8-static": dict(dtype=k.INT8, static=True, keep_normed=False),
    "fp8": dict(dtype=k.FP8, keep_normed=False, zero_centered=True),
    "fp8-blocks": dict(dtype=k.FP8, keep_normed=False, group_size=128),
}
each_norm = pytest.mark.parametrize(
    "kind", [pytest.param(name, marks=k.needs_fp8 if "fp8" in name else ()) for name in NORMS]
)
FASTEST = backends.for_capability(k.capability(k.DEVICE)).name if k.ON_GPU else "triton"


def norm_maker(tokens, width, zero_centered=False, static=False, scaled=False, **fields):
    """Each norm that it makes has the same inputs, and outputs of its own."""
    residual, weight = k.random(tokens, width), k.random(width)
    fields["static_scale"] = torch.tensor([0.02], device=k.DEVICE) if static else None
    fields["pre_quant_scale"] = k.random(1, width).float() if scaled else None
    return lambda: ops.new_norm(residual, residual, weight, 1e-6, zero_centered, **fields)


def call_of(layer, tokens, top_k=2, **fields):
    q, scale, routing = layer.inputs(tokens, top_k)
    routing.ids[1::5, 0] = routing.ids[2::9] = -1
    out = torch.full((tokens, layer.hidden), torch.nan, dtype=k.MODEL, device=k.DEVICE)
    return k.moe_call(q, layer.weights, routing, out, x_scale=scale, **layer.fields, **fields)


def assert_bits_of_two_launches(call, make):
    (fused, outputs), (apart, expected) = make(), make()
    assert ops.fuses_norm(call)
    ops.moe(replace(call, norm=fused))
    assert call.out.isnan().all()  # the sum was never stored
    ops.moe(call)
    ops.run_norm(call.out, apart)
    for got, wanted in zip(outputs, expected, strict=True):
        assert torch.equal(got.view(torch.uint8), wanted.view(torch.uint8))
    return fused


@each_norm
@pytest.mark.parametrize(("width", "top_k"), [(384, 2), (2048, 3)])
def test_the_bits_are_those_of_two_launches(kind, width, top_k):
    layer = k.Layer(FASTEST, hidden=width, width=32)
    assert_bits_of_two_launches(call_of(layer, TOKENS, top_k), norm_maker(TOKENS, width, **NORMS[kind]))


@k.each_backend
@pytest.mark.parametrize(
    ("shared", "gated", "biased"), [(False, False, True), (True, False, False), (True, True, True)]
)
def test_with_a_shared_expert_or_biases_and_against_the_reference(backend, shared, gated, biased):
    layer = k.Layer(backend, biased=biased)
    gates = k.random(TOKENS, 1).sigmoid() if gated else None
    output = SharedOutput(values=k.random(TOKENS, layer.hidden), gates=gates, routed_scale=2.5)
    call = call_of(layer, TOKENS, shared_output=output if shared else None)
    make = norm_maker(TOKENS, layer.hidden, dtype=k.INT8)
    fused, expected = assert_bits_of_two_launches(call, make), make()[0]
    ops.moe(replace(call, gate_up=layer.references[0], down=layer.references[1], norm=expected))
    for name in "total", "normed", "scales":
        assert k.worst_row_error(getattr(fused, name), getattr(expected, name)) < 0.02
    assert k.worst_row_error(fused.q * fused.scales, expected.q * expected.scales) < 0.03


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kind", "width", "top_k"),
    [
        *(
            (kind, *size)
            for kind in ("floats", "int8")
            for size in ((2048, 8), (2880, 4), (4096, 10), (7168, 8))
        ),
        pytest.param("fp8-blocks", 7168, 8, marks=k.needs_fp8),
    ],
)
def test_models_widths_with_terms_that_l2_discards(kind, width, top_k):
    """Another order of summing would show in a few of so many rows."""
    layer = k.Layer(FASTEST, count=16, hidden=width, width=128)
    for tokens in 33, 231, 231:  # the last is a replay
        assert_bits_of_two_launches(call_of(layer, tokens, top_k), norm_maker(tokens, width, **NORMS[kind]))


@pytest.mark.gpu
def test_a_loaded_norm_compiles_nothing_and_is_replayed(monkeypatch):
    layer = k.Layer(FASTEST, hidden=528)
    first = call_of(layer, 1)
    ops.load_norm(first, norm_maker(1, 528)()[0])
    ops.moe(first)
    compiled = []
    monkeypatch.setattr(
        triton.knobs.runtime, "jit_post_compile_hook", lambda **kernel: compiled.append(kernel)
    )
    replayed = launch_cache.calls["replayed"]
    for tokens in 32, 77, 77:
        shared = SharedOutput(values=k.random(tokens, 528), gates=k.random(tokens, 1))
        ops.moe(call_of(layer, tokens, shared_output=shared, norm=norm_maker(tokens, 528)()[0]))
    assert not compiled and launch_cache.calls["replayed"] == replayed + 1


def test_loading_writes_nothing():
    call, (norm, outputs) = call_of(k.Layer(FASTEST), 3), norm_maker(3, 256)()
    for output in outputs:
        output.fill_(7)
    ops.load_norm(call, norm)
    assert all((output == 7).all() for output in outputs)


def assert_refused(call):
    assert not ops.fuses_norm(call)
    with pytest.raises(ValueError, match="cannot take a norm"):
        ops.moe(replace(call, norm=norm_maker(*call.out.shape)()[0]))


@pytest.mark.parametrize(("width", "top_k"), [(72, 2), (8208, 2), (64, 17)])
def test_rows_that_do_not_suit_the_kernel_are_refused(width, top_k):
    assert_refused(call_of(k.Layer("triton", count=17, hidden=width, width=32), TOKENS, top_k))


@pytest.mark.parametrize("backend", [pytest.param("hopper", marks=k.needs_hopper), "ampere"])
def test_the_decode_kernels_take_no_norm(backend):
    assert_refused(call_of(k.Layer(backend, width=128), 1))


@k.needs_hopper
def test_a_sum_in_several_passes_takes_no_norm():
    assert_refused(call_of(k.Layer("hopper", hidden=1024, width=16), 8200, 4))


def test_a_norm_that_does_not_fit_is_refused():
    call, (norm, _) = call_of(k.Layer("triton"), TOKENS), norm_maker(TOKENS, 256)()
    for fields, message in (
        (dict(residual=None), "needs a residual"),
        (dict(residual=k.random(TOKENS + 1, 256)), "the residual has shape"),
        (dict(residual=k.random(TOKENS, 512)[:, :256]), "the residual must be contiguous"),
        (dict(weight=k.random(128)), "does not fit rows of 256"),
    ):
        with pytest.raises(ValueError, match=message):
            ops.moe(replace(call, norm=replace(norm, **fields)))
