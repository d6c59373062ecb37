from dataclasses import replace

import pytest
import torch

from tests.support import kernels as k
from vllm_w4a8.kernels import ops
from vllm_w4a8.kernels.quant_types import MXFP4, NVFP4
from vllm_w4a8.kernels.weights import Fp4Weight, pack, pack_nibbles, unpack_nibbles
from vllm_w4a8.kernels.weights.prepare import folded_weight

VALUES = [0, 0.5, 1, 1.5, 2, 3, 4, 6]


def with_scales(scales, kind=MXFP4, codes=None):
    columns = scales.shape[1] * kind.group.k
    codes = torch.randint(16, (len(scales), columns)) if codes is None else codes
    stored = scales.to(kind.scale_dtype).view(torch.uint8)
    return Fp4Weight(pack_nibbles(codes), stored, torch.ones(len(scales)), kind, columns)


def error(weight, dtype):
    return folded_weight(weight, k.prepare(weight, dtype, "reference").format).errors()


@pytest.mark.parametrize(("kind", "byte", "scale"), [(MXFP4, 125, 0.25), (NVFP4, 0x3C, 1.5)])
def test_the_canonical_form_means_what_the_standard_says(kind, byte, scale):
    codes = torch.tensor([[0x10, 0x32, 0x54, 0x76, 0x98, 0xBA, 0xDC, 0xFE]], dtype=torch.uint8)
    weight = Fp4Weight(codes, torch.tensor([[byte]], dtype=torch.uint8), torch.tensor([3.0]), kind, 16)
    assert weight.dequantize()[0].tolist() == [3 * scale * s * value for s in (1, -1) for value in VALUES]


@pytest.mark.parametrize(("dtype", "span"), [(k.INT8, 3), (k.FP8, 10)])
@pytest.mark.parametrize("top", [-100, -7, 40])
def test_mxfp4_folds_exactly_within_its_span_and_no_further(dtype, span, top):
    exponents = top - torch.arange(24).expand(8, -1) % (span + 1)
    weight = with_scales(2.0**exponents)
    form, values = k.served(weight, dtype)
    assert not form.exact and torch.equal(values, weight.dequantize()) and not error(weight, dtype).any()
    weight.scales[:, span] -= 1
    form, values = k.served(weight, dtype)
    missed = (values - weight.dequantize()).abs()
    assert not form.exact and missed.max() == 2.0 ** (top - span - 2)  # half of the least unit
    assert missed.count_nonzero() == missed[:, 32 * span : 32 * span + 32].count_nonzero()


def test_nvfp4_adds_little_to_its_own_error():
    weight = with_scales(2 ** (6.5 + 2 * torch.rand(64, 64)), NVFP4)
    steps = weight.scales.view(k.FP8).float().repeat_interleave(16, -1) / 2
    form, values = k.served(weight, k.INT8)
    measured = ((values - weight.dequantize()) / steps).square().mean(-1) / 0.3
    assert not form.exact and measured.mean() < 0.025
    torch.testing.assert_close(error(weight, k.INT8)[0], measured, rtol=1e-3, atol=0)
    form, values = k.served(weight, k.FP8)
    powers = torch.isin(unpack_nibbles(weight.codes) & 7, torch.tensor([0, 1, 2, 4, 6]))
    assert not form.exact and torch.equal(values[powers], weight.dequantize()[powers])
    torch.testing.assert_close(values, weight.dequantize(), rtol=1 / 16, atol=0)


@pytest.mark.parametrize("kind", [MXFP4, NVFP4], ids=lambda kind: kind.name)
def test_an_outsized_group_needs_fp8_or_exact_scales(kind):
    scales = torch.full((64, 16), 0.5)
    scales[5, 3] = 256
    weight = with_scales(scales, kind)
    assert [ops.folds(weight, k.per_token(dtype)) for dtype in (k.INT8, k.FP8)] == [False, True]
    form, values = k.served(weight, k.INT8)
    assert form.exact and torch.equal(values, weight.dequantize())


@k.each_dtype
@pytest.mark.parametrize("kind", [MXFP4, NVFP4], ids=lambda kind: kind.name)
def test_the_scale_of_a_group_of_zeros_changes_nothing(dtype, kind):
    codes, scales = torch.randint(16, (4, 4 * kind.group.k)), torch.full((4, 4), 2.0**-6)
    codes[:, : kind.group.k] &= 8
    codes[3] &= 8
    scales[:, 0] = 256
    form, values = k.served(weight := with_scales(scales, kind, codes), dtype)
    assert not form.exact
    torch.testing.assert_close(values, weight.dequantize(), rtol=0.05, atol=0)


@k.each_dtype
@pytest.mark.parametrize("row_scale", [0, 1e-38, 1])
def test_a_dormant_row_stays_finite(dtype, row_scale):
    weight = with_scales(2.0 ** torch.tensor([[-127, -127], [-126, -125], [-10, -11]]))
    weight = replace(weight, row_scales=weight.row_scales * row_scale)
    form, values = k.served(weight, dtype)
    assert not form.exact
    torch.testing.assert_close(values, weight.dequantize(), rtol=0, atol=1e-37)


@pytest.mark.parametrize(("kind", "byte"), [(MXFP4, 255), (NVFP4, 127), (NVFP4, 0xB8)])
def test_a_scale_that_is_no_size_is_refused(kind, byte):
    weight = with_scales(torch.ones(2, 2), kind)
    weight.scales[1, 1] = byte
    with pytest.raises(ValueError, match="NaN"):
        k.served(weight)


@k.each_fp4
@pytest.mark.parametrize("interleaved", [False, True])
def test_the_layout_keeps_the_codes(group, interleaved):
    form, codes = k.weight_format(1, 128, 256, "triton", group=group), torch.randint(16, (128, 256))
    assert torch.equal(
        pack.unpack_codes(pack.pack_codes(codes, form, interleaved), form, interleaved), codes.byte()
    )


@pytest.mark.parametrize(
    ("group", "hidden", "width", "halves"),
    [("mxfp4", 2880, 2880, 2), ("mxfp4", 4096, 2048, 2), ("nvfp4", 2048, 512, 2), ("nvfp4", 2688, 1856, 1)],
    ids=["gpt-oss", "DeepSeek-V4-Flash", "Qwen3.5-35B-A3B", "Nemotron-3-Nano"],
)
def test_an_expert_takes_at_most_3_percent_more_than_on_disk(group, hidden, width, halves):
    weights = [k.random_weight(*shape, group=group) for shape in ((halves * width, hidden), (hidden, width))]
    held = sum(tensor.nbytes for weight in weights for tensor in k.prepare(weight, k.INT8, "hopper").tensors)
    assert held <= 1.03 * sum(weight.codes.nbytes + weight.scales.nbytes for weight in weights)
