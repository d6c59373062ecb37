"""A shared expert inside the decode kernels, against the reference and against running it apart."""

from dataclasses import replace

import pytest
import torch

from tests.support import kernels as k
from vllm_w4a8.kernels import backends, ops, reference
from vllm_w4a8.kernels.cuda import moe_decode
from vllm_w4a8.kernels.moe import RouterLogits, SharedFormat, TopK
from vllm_w4a8.kernels.runtime import launch_cache
from vllm_w4a8.kernels.runtime.device import capability

each_width = pytest.mark.parametrize("bits", [16, 8])
quick_backends = pytest.mark.parametrize("backend", [pytest.param("hopper", marks=k.needs_hopper), "ampere"])


def make_call(layer, x, routing, shared, handed_over=False, **fields):
    out = torch.full_like(x, torch.nan)
    if handed_over:
        shared = replace(shared, unquantized=x)
        x, fields["x_scale"] = reference.quantize(x, layer.dtype)
    return k.moe_call(x, layer.weights, routing, out, shared=shared, **layer.fields, **fields)


def check(layer, x, routing, shared, handed_over=False, **fields):
    """The routed experts' own errors must not hide the shared one's, so their kernels' sum stands in."""
    call = make_call(layer, x, routing, shared, handed_over, **fields)
    ops.moe(call)
    alone = replace(call, shared=None, out=torch.empty_like(x))
    hidden = x.new_empty(len(x) * routing.shape[1], layer.weights[1].format.k)
    backends.on_gpu(call.gate_up.format).decode.run(alone, hidden)
    apart = reference.add_shared(alone.out, reference.shared_expert(x, shared), shared.routed_scale)
    assert k.worst_row_error(call.out, apart) < (0.006 if layer.dtype == k.INT8 else 0.06)
    if shared.down.dtype == k.INT8 and shared.gate is None:
        assert call.out.equal(apart)
    expected = replace(call, gate_up=layer.references[0], down=layer.references[1], out=torch.empty_like(x))
    ops.moe(expected)
    assert k.worst_row_error(call.out, expected.out) < k.TOLERANCES[layer.dtype][0]
    return call.out


@k.each_cuda_backend
@each_width
@pytest.mark.parametrize(
    ("dtype", "count", "hidden", "width", "top_k", "shared_width", "features"),
    [
        (k.INT8, 4, 16, 16, 1, 16, {}),
        (k.INT8, 8, 528, 48, 6, 176, {}),
        (k.INT8, 8, 64, 16, 2, 1040, dict(activation=k.RELU2, biased=True, group="mxfp4")),
        pytest.param(k.FP8, 8, 272, 80, 3, 48, {}, marks=k.needs_fp8),
        (k.INT8, 32, 2048, 512, 8, 512, {}),
        (k.INT8, 16, 4096, 1408, 8, 1408, {}),
        (k.INT8, 16, 4096, 352, 8, 352, {}),
        (k.INT8, 16, 2048, 1408, 6, 2816, {}),
        pytest.param(k.FP8, 16, 7168, 256, 8, 256, {}, marks=k.needs_fp8),
    ],
)
def test_any_shape_and_routing(backend, bits, dtype, count, hidden, width, top_k, shared_width, features):
    if hidden * width > 2**15 and not k.ON_GPU:
        pytest.skip("too large to interpret")
    layer = k.Layer(backend, dtype, count, hidden, width, **features)
    plain = k.random_shared_expert(hidden, shared_width, dtype if bits == 8 else k.MODEL, routed_scale=2.5)
    gated = replace(plain, gate=k.random(1, hidden) / hidden**0.5, routed_scale=1.0)
    expert_map = (torch.randperm(count + 2, device=k.DEVICE) - 2).clamp(min=-1).int()
    formats, decode = tuple(w.format for w in layer.weights), backends.ON_GPU[backend].decode
    sizes = (1, 2, 3, 5, 8) if k.ON_GPU else (1, 3)
    sizes = [tokens for tokens in sizes if decode.takes(tokens, top_k, formats, k.DEVICE, plain.format)]
    if not sizes and capability(k.DEVICE) in (86, 89, 120):
        pytest.skip("too little shared memory")
    assert sizes
    for tokens in sizes:
        x, padding = k.random(tokens, hidden), torch.arange(tokens, device=k.DEVICE) == 2
        check(layer, x, RouterLogits(k.random(tokens, count), top_k, True, padding), plain)
        chosen = layer.inputs(tokens, top_k)[2]
        check(layer, x, TopK(chosen.ids - 1, chosen.weights), gated, True, expert_map=expert_map)


@quick_backends
@each_width
def test_a_token_has_the_same_bits_in_any_batch_and_a_nan_stays_in_its_row(backend, bits):
    layer, x = k.Layer(backend, hidden=272, width=16), k.random(8, 272)
    shared = k.random_shared_expert(272, 48, k.INT8 if bits == 8 else k.MODEL, gate=k.random(1, 272) / 16)
    chosen = layer.inputs(8)[2]
    alone = check(layer, x[7:], TopK(chosen.ids[7:], chosen.weights[7:]), shared, handed_over=True)
    x[3, 5] = torch.nan
    ops.moe(call := make_call(layer, x, chosen, shared, handed_over=True))
    assert call.out.isnan().any(1).tolist() == [row == 3 for row in range(8)]
    assert call.out[7:].equal(alone) if bits == 8 else k.worst_row_error(call.out[7:], alone) < 0.006


@quick_backends
def test_bfloat16_and_float16_alike(monkeypatch, backend):
    """The other tests have the other type."""
    monkeypatch.setattr(k, "MODEL", torch.float16 if k.ON_GPU else torch.bfloat16)
    layer, x = k.Layer(backend, hidden=80, width=16), k.random(2, 80)
    shared = k.random_shared_expert(80, 48, k.MODEL, gate=k.random(1, 80) / 9)
    monkeypatch.setattr("vllm_w4a8.kernels.moe.pipeline._run_tiled", lambda *given: None)  # only warms up
    check(layer, x, layer.inputs(2)[2], shared, handed_over=True)


@quick_backends
def test_more_thread_blocks_than_shared_channels(monkeypatch, backend):
    if not k.ON_GPU:
        monkeypatch.setattr(moe_decode, "multiprocessors", lambda device: 20)
    layer, shared = k.Layer(backend, hidden=32, width=80), k.random_shared_expert(32, 16, k.INT8)
    assert check(layer, k.random(1, 32), layer.inputs(1)[2], shared).any()


@quick_backends
def test_a_large_batch_can_load_what_a_few_tokens_need(backend):
    layer, shared = k.Layer(backend, hidden=48, width=16), k.random_shared_expert(48, 32, k.INT8)
    large = make_call(layer, k.random(17, 48), layer.inputs(17)[2], shared)
    ops.load_shared(large)
    ops.moe(replace(large, shared=None))
    loaded = moe_decode._kernel.cache_info().misses
    check(layer, k.random(2, 48), layer.inputs(2)[2], shared)
    assert moe_decode._kernel.cache_info().misses == loaded


@pytest.mark.skipif(not k.ON_GPU, reason="the interpreter replays nothing")
@quick_backends
@each_width
@pytest.mark.parametrize("handed_over", [False, True])
def test_a_replay_reads_another_layers_shared_expert(backend, bits, handed_over):
    layer, dtype = k.Layer(backend), k.INT8 if bits == 8 else k.MODEL
    before, results = launch_cache.calls["replayed"], []
    for _ in range(3):
        shared, x = k.random_shared_expert(256, 64, dtype, gate=k.random(1, 256) / 16), k.random(2, 256)
        results.append(check(layer, x, layer.inputs(2)[2], shared, handed_over))
    assert launch_cache.calls["replayed"] > before and not results[1].equal(results[2])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (lambda s: dict(gate_up=s.gate_up[:-16]), "gate/up weight must be"),
        (lambda s: dict(down=s.down.T.contiguous().T), "down weight must be contiguous"),
        (lambda s: dict(gate=k.random(1, 256).float()), "gate must be"),
        (lambda s: dict(down_scales=torch.ones(256, 1)), "has scales if"),
        (lambda s: dict(unquantized=k.random(2, 256)), "unquantized input once"),
        (lambda s: dict(gate=k.random(1, 257)[:, 1:]), "16-byte boundaries"),
    ],
)
def test_what_the_kernels_would_misread_is_refused(changes, message):
    layer, shared = k.Layer("ampere"), k.random_shared_expert(256, 64, k.MODEL)
    call = make_call(layer, k.random(2, 256), layer.inputs(2)[2], replace(shared, **changes(shared)))
    with pytest.raises(ValueError, match=message):
        ops.moe(call)


@pytest.mark.parametrize(("backend", "tokens"), [("ampere", 9), ("triton", 1)])
def test_no_other_kernel_drops_it(backend, tokens):
    layer, shared = k.Layer(backend), k.random_shared_expert(256, 64, k.MODEL)
    formats = tuple(weight.format for weight in layer.weights)
    assert ops.shared_tokens(2, 4, formats, shared.format, k.DEVICE) < tokens
    with pytest.raises(ValueError, match="only the decode kernels take a shared expert"):
        ops.moe(make_call(layer, k.random(tokens, 256), layer.inputs(tokens)[2], shared))


@each_width
@pytest.mark.parametrize(("hidden", "width"), [(2048, 512), (4096, 1408)])
def test_on_an_h100_the_down_kernel_still_fits_beside_the_first(bits, hidden, width):
    target, shared = moe_decode.Target.for_card(90), SharedFormat(width, bits)
    forms = (
        k.weight_format(8, 2 * width, hidden, "hopper", gated=True),
        k.weight_format(8, hidden, width, "hopper"),
    )
    for tokens in 1, 2:
        first, second = (
            moe_decode._grid(target, forms[down], tokens, 8, 132, shared, down) for down in (0, 1)
        )
        assert (
            max(first.shared_bytes, second.shared_bytes) + second.shared_bytes + 1024 <= target.shared_bytes
        )
