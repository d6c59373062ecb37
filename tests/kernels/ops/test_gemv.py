import pytest
import torch

from tests.support import kernels as k
from vllm_w4a8.kernels import ops, reference


def weight(n, columns):
    values = torch.randint(-128, 128, (n, columns), dtype=k.INT8, device=k.DEVICE)
    return values, (torch.rand(n, 1, device=k.DEVICE) + 1) / (100 * columns**0.5)


def on_gpu(*case):
    return pytest.param(*case, marks=pytest.mark.gpu)


@pytest.mark.parametrize(
    ("tokens", "n", "columns"),
    [
        (1, 80, 2064),  # a warp's steps cross from one fragment to the next, and its stages go round
        (3, 32, 208),
        (8, 16, 208),
        pytest.param(2, 1552, 48, marks=k.slow_without_a_gpu),  # two blocks for each multiprocessor
        pytest.param(4, 16, 8208, marks=k.slow_without_a_gpu),  # quantizing apart
        *(on_gpu(tokens, 5120, 2880) for tokens in range(1, 9)),
        on_gpu(4, 4096, 12288),
        on_gpu(2, 151936, 2048),
    ],
)
def test_it_has_the_references_bits(tokens, n, columns):
    x, layer = k.random(tokens, columns) * k.random(tokens, 1), weight(n, columns)
    q, scale = reference.quantize(x, k.INT8)
    expected = reference.scaled_mm(q, scale, *layer, None, k.MODEL)
    for given in (x, None), (q, scale):
        assert torch.equal(ops.gemv(*given, *layer, None, k.MODEL), expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, pytest.param(torch.float16, marks=k.slow_without_a_gpu)])
@pytest.mark.parametrize(
    ("tokens", "n", "columns"),
    [
        (1, 48, 1040),  # a warp's tiles cross from one fragment to the next, and its stages go round
        (3, 32, 80),
        *(on_gpu(tokens, 5120, 2880) for tokens in range(1, 5)),
        on_gpu(2, 4096, 12288),  # the most that 99 KiB of shared memory hold
        on_gpu(2, 151936, 2048),
    ],
)
def test_16_bit_weights_and_a_token_alone_has_the_same_bits(tokens, n, columns, dtype):
    x, values, bias = (k.random(*shape).to(dtype) for shape in ((tokens, columns), (n, columns), (n,)))
    out = ops.gemv(x, None, values, None, bias, dtype)
    rounding = torch.finfo(dtype).eps
    torch.testing.assert_close(out.float(), reference.float_mm(x, values, bias), rtol=rounding, atol=2e-3)
    assert torch.equal(ops.gemv(x[-1:], None, values, None, bias, dtype), out[-1:])


def test_a_bias_a_static_scale_and_rows_with_gaps():
    layer, bias, static = weight(48, 208), k.random(48), torch.tensor([0.03], device=k.DEVICE)
    q = reference.quantize(k.random(3, 300), k.INT8, static)[0][:, 1:209]
    expected = reference.scaled_mm(q, static, *layer, bias, k.MODEL)
    assert k.worst_row_error(ops.gemv(q, static, *layer, bias, k.MODEL), expected) < 2e-3


def test_zeros_give_zeros_and_a_nan_stays_in_its_row():
    x = k.random(3, 208)
    x[0], x[1, 5] = 0, torch.nan
    out = ops.gemv(x, None, *weight(16, 208), None, k.MODEL)
    assert not out[0].any() and out[1].isnan().all() and out[2].isfinite().all()


def test_what_it_cannot_take_is_refused():
    assert ops.gemv_tokens(k.DEVICE, 24, 208, 8, k.MODEL) == 0
    assert ops.gemv_tokens(k.DEVICE, 16, 208, 8, torch.float32) == 0
    with pytest.raises(ValueError, match="the GEMV cannot take"):
        ops.gemv(k.random(5, 208), None, k.random(16, 208), None, None, k.MODEL)
    for x in k.random(9, 208), k.random(1, 208).float():
        with pytest.raises(ValueError, match="the GEMV cannot take"):
            ops.gemv(x, None, *weight(16, 208), None, k.MODEL)
