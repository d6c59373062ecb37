import pytest
import torch

from tests.support import kernels as k
from vllm_w4a8.kernels import backends, ops
from vllm_w4a8.kernels.weights import Int4Weight, pack, pack_nibbles, unpack_nibbles
from vllm_w4a8.kernels.weights.prepare import folded_weight


def with_scales(scales, zero=None):
    codes = pack_nibbles(torch.randint(16, (len(scales), scales.shape[1] * 128)))
    zeros = None if zero is None else torch.full(scales.shape, zero, dtype=torch.uint8)
    return Int4Weight(codes, scales, zeros, 128, scales.shape[1] * 128)


@k.each_dtype
@pytest.mark.parametrize("group", [32, 64, 128])
def test_the_layout_is_invertible(dtype, group):
    weight = k.random_weight(2, 96, 200, group=group)
    packed = k.prepare(weight, dtype, "triton", gated=True)
    order = pack.row_order(packed.format, k.DEVICE)
    codes, words = (
        pack.unpack_codes(packed.values, packed.format, interleaved=False),
        pack.unpack_group_scales(packed.group_scales),
    )
    assert sorted(order[order >= 0].tolist()) == list(range(96))
    assert torch.equal(codes[:, :96, :200], unpack_nibbles(weight.codes)[:, order[:96]])
    assert torch.equal(words[:, :96, : weight.zeros.shape[-1]] & 15, weight.zeros[:, order[:96]].short())
    blocks = pack.pack_codes(codes, packed.format, interleaved=True)
    assert torch.equal(pack.unpack_codes(blocks, packed.format, interleaved=True), codes)
    assert torch.equal(blocks[..., 1024:1040], packed.values[..., 16:32])  # the first row's second piece
    tensors = packed.values, packed.group_scales, packed.channel_scales
    assert sum(tensor.nbytes for tensor in tensors) == packed.format.packed_bytes


@pytest.mark.parametrize("zero", [None, 0, 15])
def test_folding_never_wraps_around(zero):
    weight = with_scales((torch.rand(64, 8) + 1) * (torch.randint(2, (64, 8)) * 2 - 1), zero)
    form, values = k.served(weight)
    assert not form.exact and 0 < folded_weight(weight, form).errors().mean() < 0.1
    assert ((values - weight.dequantize()).abs() < 0.3 * weight.scales.abs().repeat_interleave(128, -1)).all()


@pytest.mark.parametrize("groups", [slice(None), slice(2, 5)], ids=["whole", "shard"])
def test_whole_multiples_of_one_scale_fold_without_error(groups):
    weight = with_scales((torch.randint(1, 17, (64, 8)) * torch.rand(64, 1))[:, groups])
    form, values = k.served(weight)
    assert not form.exact
    torch.testing.assert_close(values, weight.dequantize())


@k.each_dtype
@pytest.mark.parametrize(
    ("rows", "factor", "exact"), [(64, 4, False), (64, 32, True), (1, 16, False), (1, 256, True)]
)
def test_an_outsized_group_gets_exact_scales(dtype, rows, factor, exact):
    scales = torch.rand(64, 16) / 4 + 1
    scales[:rows, 3] *= factor
    weight = with_scales(scales.bfloat16())
    form, values = k.served(weight, dtype)
    assert form.exact == exact
    assert torch.equal(values, weight.dequantize()) == exact


def test_dead_and_tiny_channels_stay_finite():
    weight = with_scales(torch.tensor([[0.0, 0.0], [1e-23, 2e-23], [1e-8, 0.0]]))
    torch.testing.assert_close(k.served(weight)[1], weight.dequantize(), rtol=1e-5, atol=0)


def test_bad_weights_are_refused():
    with pytest.raises(ValueError, match="NaN or infinity"):
        k.served(with_scales(torch.tensor([[1.0, torch.inf]])))
    with pytest.raises(ValueError, match="one is 16"):
        k.served(with_scales(torch.ones(1, 1), zero=16))
    with pytest.raises(ValueError, match="multiple of 32, not 48"):
        Int4Weight(torch.zeros(1, 48, dtype=torch.uint8), torch.ones(1, 2), None, 48, 96)


@pytest.mark.parametrize("backend", ["hopper", "triton", "reference"])
@pytest.mark.parametrize(
    ("shape", "group", "kernel_group", "aligned"),
    [
        ((3, 96, 256), 64, 64, True),
        ((80, 384), 96, 32, True),
        ((2, 40, 512), 256, 128, False),
        ((16, 40), 40, 128, False),
    ],
)
def test_the_format_follows_from_shapes_alone(backend, shape, group, kernel_group, aligned):
    options = {"backend": backend, "gated": True, "batch_invariant": True}
    prepared = ops.prepare(k.random_weight(*shape, group=group), k.per_token(k.FP8), **options)
    form = k.weight_format(*(1, *shape)[-3:], dtype=k.FP8, group=group, **options)
    assert form == prepared.format and form.group_size == kernel_group
    assert form.backend == ("triton" if backend == "hopper" and not aligned else backend)
    assert backend == "reference" or form.packed_bytes == sum(tensor.nbytes for tensor in prepared.tensors)


def test_scales_that_do_not_fold_move_a_weight_from_hopper_to_triton():
    form = ops.prepare(k.random_weight(64, 256, uneven=True), k.per_token(k.INT8), backend="hopper").format
    assert form == k.weight_format(1, 64, 256, "hopper", exact=True) and form.backend == "triton"


def test_a_card_gets_its_own_back_end_or_triton():
    defaults = {80: "ampere", 89: "ampere", 90: "hopper", 100: "triton", 121: "ampere"}
    assert {card: backends.for_capability(card).name for card in defaults} == defaults
    with pytest.raises(ValueError, match=r"back end must be one of .* not 'cuda'"):
        k.weight_format(1, 64, 128, "cuda")
