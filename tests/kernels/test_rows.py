import pytest
import torch

from tests.support import kernels as k
from vllm_w4a8.kernels import ops


def rows(*shape):
    return torch.randn(shape, device=k.DEVICE).to(k.MODEL)


def scale_for(static):
    return torch.tensor([0.005], device=k.DEVICE) if static else None  # small enough to clip


def assert_quantized_from(x, q, scale, static):
    expected_q, expected_scale = ops.quantize(x, q.dtype, scale_for(static), reference=True)
    assert torch.equal(scale, expected_scale)
    assert torch.equal(q.float(), expected_q.float())


@k.each_dtype
@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("width", [40, 768, 2048, 4096, 7168, 14336])
def test_quantize(dtype, static, width):
    x = rows(5, 2 * width)[:, :width]
    x[2] = 0
    q, scale = ops.quantize(x, dtype, scale_for(static))
    assert_quantized_from(x, q, scale, static)
    assert not q[2].float().any() and (scale > 0).all()


@k.each_dtype
@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("plus_one", [False, True])
@pytest.mark.parametrize(("width", "added"), [(576, False), (2048, True), (7168, True)])
def test_norm(dtype, static, plus_one, width, added):
    arguments = (rows(2, 3, width), rows(2, 3, width) if added else None, rows(width), 1e-6, plus_one, dtype)
    q, scale, normed, total = ops.rms_norm_quant(*arguments, scale_for(static))
    _, _, expected, expected_total = ops.rms_norm_quant(*arguments, scale_for(static), reference=True)
    assert k.worst_row_error(normed, expected) < 2e-3
    assert torch.equal(total, expected_total) if added else total is None
    assert_quantized_from(normed, q, scale, static)
    lean_q, _, nothing, _ = ops.rms_norm_quant(*arguments, scale_for(static), keep_normed=False)
    assert nothing is None and torch.equal(lean_q.float(), q.float())


@k.each_dtype
def test_nan_stays_in_its_row_and_is_not_hidden(dtype):
    x, weight = rows(3, 256), rows(256)
    clean = ops.rms_norm_quant(x, None, weight, 1e-6, False, dtype)
    x[1, 7] = torch.nan
    q, scale, _, _ = ops.rms_norm_quant(x, None, weight, 1e-6, False, dtype)
    assert scale[1].isnan() and ops.quantize(x, dtype)[1][1].isnan()
    assert torch.equal(q.float()[::2], clean[0].float()[::2]) and torch.equal(scale[::2], clean[1][::2])
