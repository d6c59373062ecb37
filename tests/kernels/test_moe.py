import pytest
import torch

from tests.support import kernels as k
from vllm_w4a8.kernels import experts, ops, plans, reference
from vllm_w4a8.kernels.plans import Plan
from vllm_w4a8.kernels.routing import Chosen, Logits

# For the worst row and for the whole output. Sums that differ in their last bits can tip the intermediate's
# 8-bit rounding, and where one FP8 value dominates a row, its step is up to an eighth of that row.
TOLERANCES = {k.INT8: (0.012, 0.003), k.FP8: (0.125, 0.03)}


class Layer:
    def __init__(self, backend, dtype=k.INT8, count=4, hidden=256, width=80, group=128, uneven=False):
        self.dtype, self.count, self.hidden = dtype, count, hidden
        gate_up = k.random_weight(count, 2 * width, hidden, group=group)
        down = k.random_weight(count, hidden, width, group=group, uneven=uneven)
        self.weights = (
            k.prepare(gate_up, dtype, backend, True),
            k.prepare(down, dtype, "triton" if uneven else backend),
        )
        self.references = k.prepare(gate_up, dtype, "reference", True), k.prepare(down, dtype, "reference")

    def inputs(self, tokens, top_k=2):
        logits = torch.randn(tokens, self.count, device=k.DEVICE) + torch.randn(self.count, device=k.DEVICE)
        return *k.random_rows(tokens, self.hidden, self.dtype), reference.choose(
            Logits(logits, top_k, True)
        ).plain()

    def run(self, q, scale, routing, tile=None, expert_map=None, down_scale=None):
        """The output and the scratch start as NaN."""
        out = torch.full((len(q), self.hidden), torch.nan, dtype=k.MODEL, device=k.DEVICE)
        size = ops.moe_scratch_bytes(*routing.shape, *self.weights, k.MODEL)
        scratch = torch.full((size,), 255, dtype=torch.uint8, device=k.DEVICE)
        arguments = (q, scale, *self.weights, routing, out, expert_map, down_scale, scratch)
        if tile is None:
            ops.moe(*arguments)
        else:
            experts.moe(*arguments, plan=Plan(tile.tokens, (tile, tile)))
        return out

    def check(self, q, scale, routing, tile=None, expert_map=None, down_scale=None):
        actual = self.run(q, scale, routing, tile, expert_map, down_scale)
        expected = torch.empty_like(actual)
        ops.moe(q, scale, *self.references, routing, expected, expert_map, down_scale)
        worst, whole = TOLERANCES[self.dtype]
        assert k.worst_row_error(actual, expected) < worst
        assert k.worst_row_error(actual.flatten(), expected.flatten()) < whole
        return actual


def paths(backend):
    """On Hopper a few tokens run in tiles only if they are given one."""
    return [None, k.HOPPER_TILES[0]] if backend == "hopper" else [None]


@k.each_tile
@k.each_dtype
@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("group", [32, 64, 128] if k.ON_GPU else [64])
def test_every_tile(tile, dtype, static, group):
    shape = {"count": 24, "hidden": 1040, "width": 528} if k.ON_GPU else {"count": 2, "hidden": 144}
    layer = Layer(k.backend_of(tile), dtype, group=group, **shape)
    down_scale = (torch.rand(layer.count, device=k.DEVICE) + 1) * 0.03 if static else None
    for tokens in (1, 150, 1500) if k.ON_GPU else (18,):
        layer.check(*layer.inputs(tokens), tile, down_scale=down_scale)


@k.each_backend
def test_int8_is_bit_identical_in_any_batch_and_tile(backend):
    layer = Layer(backend, count=3, **({"hidden": 640, "width": 512} if k.ON_GPU else {"hidden": 128}))
    q, scale, routing = layer.inputs(257 if k.ON_GPU else 17, top_k=3)
    whole = layer.check(q, scale, routing)
    for tile in k.HOPPER_TILES if backend == "hopper" else k.TRITON_TILES:
        for part in (slice(5, 6), slice(None)):
            some = Chosen(routing.ids[part], routing.weights[part])
            assert torch.equal(layer.run(q[part], scale[part], some, tile), whole[part])


@k.each_backend
@pytest.mark.parametrize("id_dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("mapped", [False, True])
def test_ids_that_name_no_expert_add_nothing(backend, id_dtype, mapped):
    layer = Layer(backend, count=2)
    q, scale, routing = layer.inputs(5)
    ids = torch.tensor([[-1, -1], [2, -1], [0, 1], [4, 3], [3, 3]], dtype=id_dtype, device=k.DEVICE)
    expert_map = torch.tensor([-1, -1, 0, 1], dtype=torch.int32, device=k.DEVICE) if mapped else None
    for tile in paths(backend):
        out = layer.check(q, scale, Chosen(ids, routing.weights), tile, expert_map)
        assert out.any(1).tolist() == [False, mapped, not mapped, mapped, mapped]
        assert not layer.run(q, scale, Chosen(torch.full_like(ids, -1), routing.weights), tile).any()


@k.each_backend
@k.each_dtype
def test_zero_rows_give_zeros_and_nan_rows_harm_no_other(backend, dtype):
    layer = Layer(backend, dtype, count=2)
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
def test_no_tokens(backend):
    layer = Layer(backend, count=2)
    assert layer.run(*layer.inputs(0)).shape == (0, layer.hidden)


@k.each_backend
def test_one_projection_with_exact_scales(backend):
    layer = Layer(backend, count=2, group=32, uneven=True)
    assert [weight.format.exact for weight in layer.weights] == [False, True]
    layer.check(*layer.inputs(7))


def test_odd_shapes():
    layer = Layer("triton", count=5, hidden=72, width=29)
    layer.check(*layer.inputs(6, top_k=3))


@k.needs_hopper
@pytest.mark.parametrize("tokens", [1, 32, 33, 700])
def test_from_unquantized_input_and_logits_in_a_graph(tokens):
    """Replays overlap each kernel with its neighbours, and reuse the scratch at once."""
    layer = Layer("hopper", count=40, hidden=512, width=256)
    inputs = [torch.empty(4, tokens, width, dtype=k.MODEL, device=k.DEVICE).normal_() for width in (512, 40)]
    outputs = torch.empty_like(inputs[0])

    def run_all():
        for x, logits, out in zip(*inputs, outputs, strict=True):
            ops.moe(x, None, *layer.weights, Logits(logits, 6, True), out)

    run_all()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run_all()
    for _ in range(3):
        for tensor in inputs:
            tensor.normal_()
        graph.replay()
        for x, logits, out in zip(*inputs, outputs, strict=True):
            assert torch.equal(out, layer.check(x, None, Logits(logits, 6, True)))


@k.needs_hopper
@k.each_dtype
@pytest.mark.parametrize("group", [32, 128])
def test_the_down_product_in_passes_over_its_channels(dtype, group):
    layer = Layer("hopper", dtype, count=8, hidden=2896, width=272, group=group)
    q, scale, routing = layer.inputs(2049, top_k=6)
    assert plans.down_columns(2049 * 6, layer.weights[1].format) == 1024
    whole = layer.check(q, scale, routing)
    some = layer.run(q[-99:], scale[-99:], Chosen(routing.ids[-99:], routing.weights[-99:]))
    assert dtype == k.FP8 or torch.equal(some, whole[-99:])


@pytest.mark.gpu
@k.each_backend
@pytest.mark.parametrize(("tokens", "hidden"), [(131073, 2048), (37451, 7168)])
def test_offsets_past_32_bits(backend, tokens, hidden):
    layer = Layer(backend, count=8, hidden=hidden, width=64)
    x = torch.randn(tokens, hidden, dtype=k.MODEL, device=k.DEVICE)
    ids = torch.arange(8, device=k.DEVICE).expand(tokens, 8)
    weights = torch.rand(tokens, 8, device=k.DEVICE)
    last = layer.run(x, None, Chosen(ids, weights))[-1500:].clone()
    assert torch.equal(last, layer.check(x[-1500:], None, Chosen(ids[-1500:], weights[-1500:])))


def test_wrong_input_is_refused():
    layer = Layer("triton", count=2)
    q, scale, routing = layer.inputs(3)
    out = torch.empty(3, layer.hidden, dtype=k.MODEL, device=k.DEVICE)
    with pytest.raises(ValueError, match="not a gate/up weight"):
        ops.moe(q, scale, *layer.weights[::-1], routing, out)
    with pytest.raises(ValueError, match="2 tokens do not fit"):
        ops.moe(q[:2], scale[:2], *layer.weights, routing, out)
    with pytest.raises(ValueError, match="bytes of scratch"):
        ops.moe(q, scale, *layer.weights, routing, out, scratch=q.new_empty(8, dtype=torch.uint8))
    with pytest.raises(ValueError, match="triton kernels cannot choose"):
        ops.moe(q, scale, *layer.weights, Logits(routing.weights, 1, True), out)
