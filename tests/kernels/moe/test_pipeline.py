import pytest
import torch

from tests.support import kernels as k
from vllm_w4a8.kernels import backends, ops, reference
from vllm_w4a8.kernels.cuda import gemm as cuda_gemm
from vllm_w4a8.kernels.moe import RouterLogits, SharedOutput, TopK, pipeline
from vllm_w4a8.kernels.moe.scratch import cut
from vllm_w4a8.kernels.runtime.device import multiprocessors
from vllm_w4a8.kernels.runtime.nvrtc import Kernel
from vllm_w4a8.kernels.tuning import sm90
from vllm_w4a8.kernels.tuning.plans import Plan


def paths(backend):
    """In CUDA a few tokens run in tiles only if they are given one."""
    return [None] if backend == "triton" else [None, backends.ON_GPU[backend].tiles[0]]


def cpu_shape(tile):
    """Split-K needs a step for each share."""
    return {"count": 2, "hidden": 128 * tile.split_k + 16, "width": 128 * tile.split_k - 48}


@k.each_tile
@k.each_dtype
@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("group", [32, 64, 128] if k.ON_GPU else [64])
def test_every_tile(tile, dtype, static, group):
    shape = {"count": 24, "hidden": 1040, "width": 528} if k.ON_GPU else cpu_shape(tile)
    layer = k.Layer(k.backend_of(tile), dtype, group=group, **shape)
    down_scale = (torch.rand(layer.count, device=k.DEVICE) + 1) * 0.03 if static else None
    for tokens in (1, 150, 1500) if k.ON_GPU else (18,):
        layer.check(*layer.inputs(tokens), tile, down_scale=down_scale)


GPT_OSS = dict(group="mxfp4", activation=k.OAI, biased=True)
NEMOTRON = dict(group="nvfp4", activation=k.RELU2)


@k.each_tile
@k.each_dtype
@pytest.mark.parametrize("features", [GPT_OSS, NEMOTRON], ids=["gpt-oss", "nemotron"])
def test_every_tile_with_fp4_biases_and_other_activations(tile, dtype, features):
    shape = {"count": 24, "hidden": 1040, "width": 528} if k.ON_GPU else cpu_shape(tile)
    layer = k.Layer(k.backend_of(tile), dtype, **features, **shape)
    for tokens in (1, 150, 1500) if k.ON_GPU else (5,):
        layer.check(*layer.inputs(tokens), tile)


@k.each_backend
@pytest.mark.parametrize(
    "features", [{}, pytest.param(GPT_OSS, marks=pytest.mark.gpu)], ids=["plain", "gpt-oss"]
)
def test_int8_is_bit_identical_in_any_batch_and_tile(backend, features):
    shape = {"hidden": 640, "width": 512} if k.ON_GPU else {"hidden": 128}
    layer = k.Layer(backend, count=3, **features, **shape)
    q, scale, routing = layer.inputs(257 if k.ON_GPU else 17, top_k=3)
    whole = layer.check(q, scale, routing)
    for tile in backends.ON_GPU[backend].tiles:
        if not all(tile.fits(weight.format) for weight in layer.weights):
            continue
        for part in (slice(5, 6), slice(None)):
            some = TopK(routing.ids[part], routing.weights[part])
            assert torch.equal(layer.run(q[part], scale[part], some, tile), whole[part])


@k.each_backend
@pytest.mark.parametrize("id_dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("mapped", [False, True])
def test_ids_that_name_no_expert_add_nothing(backend, id_dtype, mapped):
    layer = k.Layer(backend, count=2, biased=id_dtype == torch.int64)
    q, scale, routing = layer.inputs(5)
    ids = torch.tensor([[-1, -1], [2, -1], [0, 1], [4, 3], [3, 3]], dtype=id_dtype, device=k.DEVICE)
    expert_map = torch.tensor([-1, -1, 0, 1], dtype=torch.int32, device=k.DEVICE) if mapped else None
    for tile in paths(backend):
        out = layer.check(q, scale, TopK(ids, routing.weights), tile, expert_map)
        assert out.any(1).tolist() == [False, mapped, not mapped, mapped, mapped]
        assert not layer.run(q, scale, TopK(torch.full_like(ids, -1), routing.weights), tile).any()


@k.each_backend
@k.each_dtype
@pytest.mark.parametrize("activation", [k.SILU, k.OAI, k.RELU2], ids=["silu", "clamped", "relu2"])
def test_zero_rows_give_zeros_and_nan_rows_harm_no_other(backend, dtype, activation):
    layer = k.Layer(backend, dtype, count=2, activation=activation)
    _, _, routing = layer.inputs(8)
    x = torch.randn(8, layer.hidden, device=k.DEVICE).to(k.MODEL)
    x[1] = 0
    for tile in paths(backend):
        clean = layer.check(x, None, routing, tile)
        padded = layer.run(
            x.index_fill(0, torch.arange(3, 8, device=k.DEVICE), torch.nan), None, routing, tile
        )
        assert torch.equal(padded[:3], clean[:3]) and not clean[1].any() and padded[3:].isnan().all()


@k.each_backend
def test_padding_rows_may_hold_anything(backend):
    """DeepEP v2 leaves them unwritten, with their router weights, and marks them only by their ids."""
    layer = k.Layer(backend, count=2, **GPT_OSS)
    x, (_, _, routing) = k.random(6, layer.hidden), layer.inputs(6)
    routing.ids[::2] = -1
    for tile in paths(backend):
        clean = layer.check(x, None, routing, tile)
        dirty, weights = x.clone(), routing.weights.clone()
        dirty[::2], weights[::2] = torch.nan, torch.nan
        assert torch.equal(layer.run(dirty, None, TopK(routing.ids, weights), tile), clean)


@pytest.mark.gpu
@k.each_cuda_backend
@pytest.mark.parametrize("tokens", [1, 4000])
def test_multiprocessors_can_be_left_to_communication(monkeypatch, backend, tokens):
    layer, grids, launch = k.Layer(backend, count=8, hidden=1024, width=512), [], Kernel.launch
    inputs, tile = layer.inputs(tokens), None if tokens == 1 else backends.ON_GPU[backend].tiles[-1]
    whole = layer.check(*inputs, tile)

    def counted(kernel, params, **sizes):
        grids.append((type(params), sizes["blocks"]))
        launch(kernel, params, **sizes)

    monkeypatch.setattr(Kernel, "launch", counted)
    layer.fields["spare_sms"] = 20
    assert torch.equal(layer.run(*inputs, tile), whole)
    gemms = [blocks for kind, blocks in grids if kind is cuda_gemm.Params]
    assert len(gemms) == 2 and (tokens == 1 or gemms == [multiprocessors(k.DEVICE) - 20] * 2)


@k.each_backend
def test_no_tokens(backend):
    layer = k.Layer(backend, count=2)
    assert layer.run(*layer.inputs(0)).shape == (0, layer.hidden)


@k.each_backend
def test_one_projection_with_exact_scales(backend):
    layer = k.Layer(backend, count=2, group=32, uneven=True)
    assert [weight.format.exact for weight in layer.weights] == [False, True]
    layer.check(*layer.inputs(7))


def test_odd_shapes():
    layer = k.Layer("triton", count=5, hidden=72, width=29)
    layer.check(*layer.inputs(6, top_k=3))


@pytest.mark.gpu
@k.each_cuda_backend
@pytest.mark.parametrize("tokens", [1, 32, 33, 700])
def test_from_unquantized_input_and_logits_in_a_graph(backend, tokens):
    """Replays overlap each kernel with its neighbours, and reuse the scratch at once."""
    layer = k.Layer(backend, count=40, hidden=512, width=256)
    inputs = [torch.empty(4, tokens, width, dtype=k.MODEL, device=k.DEVICE).normal_() for width in (512, 40)]
    outputs = torch.empty_like(inputs[0])

    def run_all():
        for x, logits, out in zip(*inputs, outputs, strict=True):
            ops.moe(k.moe_call(x, layer.weights, RouterLogits(logits, 6, True), out))

    run_all()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run_all()
    for _ in range(3):
        for tensor in inputs:
            tensor.normal_()
        graph.replay()
        for x, logits, out in zip(*inputs, outputs, strict=True):
            assert torch.equal(out, layer.check(x, None, RouterLogits(logits, 6, True)))


@k.needs_hopper
@k.each_dtype
@pytest.mark.parametrize(
    "features", [dict(group=32), {}, GPT_OSS, NEMOTRON], ids=["32", "128", "gpt-oss", "nemotron"]
)
def test_the_down_gemm_in_passes_over_its_channels(dtype, features):
    layer = k.Layer("hopper", dtype, count=8, hidden=2896, width=272, **features)
    q, scale, routing = layer.inputs(2049, top_k=6)
    assert sm90.down_pass_n(2049 * 6, layer.weights[1].format) == 1024
    whole = layer.check(q, scale, routing)
    some = layer.run(q[-99:], scale[-99:], TopK(routing.ids[-99:], routing.weights[-99:]))
    assert dtype == k.FP8 or torch.equal(some, whole[-99:])


@pytest.mark.gpu
@pytest.mark.parametrize("tile", [tile for tile in k.HOPPER_TILES if tile.split_k == 1], ids=str)
@pytest.mark.parametrize("width", [80, 272, 528], ids=["4 a claim", "2 a claim", "1 a claim"])
def test_thread_blocks_claim_every_tile_and_leave_their_counters_at_zero(tile, width):
    layer = k.Layer("hopper", count=211, hidden=1040, width=width)
    for tokens in 37, 150:
        q, scale, routing = layer.inputs(tokens, top_k=7)
        scratch = k.nan_scratch(tokens, 7, layer.weights)
        expected, out = layer.check(q, scale, routing, tile), q.new_full(q.shape, torch.nan, dtype=k.MODEL)
        call = k.moe_call(q, layer.weights, routing, out, x_scale=scale, scratch=scratch)
        pipeline.run(call, Plan(tile.m, (tile, tile)))
        (header,) = cut(scratch, ((4,), torch.int32))
        assert torch.equal(out, expected) and header[1:].tolist() == [7 * tokens, 0, 0]


@pytest.mark.gpu
@k.each_backend
@pytest.mark.parametrize(("tokens", "hidden"), [(131073, 2048), (37451, 7168)])
def test_offsets_past_32_bits(backend, tokens, hidden):
    layer = k.Layer(backend, count=8, hidden=hidden, width=64)
    x = torch.randn(tokens, hidden, dtype=k.MODEL, device=k.DEVICE)
    ids = torch.arange(8, device=k.DEVICE).expand(tokens, 8)
    weights = torch.rand(tokens, 8, device=k.DEVICE)
    last = layer.run(x, None, TopK(ids, weights))[-1500:].clone()
    assert torch.equal(last, layer.check(x[-1500:], None, TopK(ids[-1500:], weights[-1500:])))


def test_wrong_input_is_refused():
    layer = k.Layer("triton", count=2)
    q, scale, routing = layer.inputs(3)
    out = torch.empty(3, layer.hidden, dtype=k.MODEL, device=k.DEVICE)
    with pytest.raises(ValueError, match="not a gate/up weight"):
        ops.moe(k.moe_call(q, layer.weights[::-1], routing, out, x_scale=scale))
    with pytest.raises(ValueError, match="2 tokens do not fit"):
        ops.moe(k.moe_call(q[:2], layer.weights, routing, out, x_scale=scale[:2]))
    with pytest.raises(ValueError, match="bytes of scratch"):
        ops.moe(
            k.moe_call(
                q, layer.weights, routing, out, x_scale=scale, scratch=q.new_empty(8, dtype=torch.uint8)
            )
        )
    with pytest.raises(ValueError, match="triton kernels cannot choose"):
        ops.moe(k.moe_call(q, layer.weights, RouterLogits(routing.weights, 1, True), out, x_scale=scale))


@k.each_backend
@pytest.mark.parametrize(("tokens", "gated", "scale"), [(1, True, 1.0), (21, False, 2.5), (21, True, 0.5)])
def test_the_sum_adds_a_shared_experts_output(monkeypatch, backend, tokens, gated, scale):
    monkeypatch.setattr(
        backends.ON_GPU[backend], "down_pass_n", lambda *given: 528 if backend == "triton" else 256
    )
    layer, values, gates = k.Layer(backend, hidden=528, width=32), k.random(tokens, 528), k.random(tokens, 1)
    inputs = layer.inputs(tokens)
    expected = reference.add_shared(layer.check(*inputs), gates * values if gated else values, scale)
    layer.fields["shared_output"] = SharedOutput(
        values=values, gates=gates if gated else None, routed_scale=scale
    )
    assert layer.check(*inputs).equal(expected)
