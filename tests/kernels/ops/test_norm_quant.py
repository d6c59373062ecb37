import pytest
import torch

from tests.support import kernels as k
from vllm_w4a8.kernels import ops, reference
from vllm_w4a8.kernels.triton import norm_router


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
    x = k.random(5, 2 * width)[:, :width]
    x[2] = 0
    q, scale = ops.quantize(x, dtype, scale_for(static))
    assert_quantized_from(x, q, scale, static)
    assert not q[2].float().any() and (scale > 0).all()


@k.each_dtype
@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("zero_centered", [False, True])
@pytest.mark.parametrize(("width", "added"), [(576, False), (2048, True), (7168, True)])
def test_norm(dtype, static, zero_centered, width, added):
    arguments = (
        k.random(2, 3, width),
        k.random(2, 3, width) if added else None,
        k.random(width),
        1e-6,
        zero_centered,
        dtype,
    )
    q, scale, normed, total = ops.rms_norm_quant(*arguments, scale_for(static))
    _, _, expected, expected_total = ops.rms_norm_quant(*arguments, scale_for(static), reference=True)
    assert k.worst_row_error(normed, expected) < 2e-3
    assert torch.equal(total, expected_total) if added else total is None
    assert_quantized_from(normed, q, scale, static)
    lean_q, _, nothing, _ = ops.rms_norm_quant(*arguments, scale_for(static), keep_normed=False)
    assert nothing is None and torch.equal(lean_q.float(), q.float())


@pytest.mark.parametrize("zero_centered", [False, True])
@pytest.mark.parametrize(("width", "added"), [(40, True), (576, False), (2048, True), (7168, True)])
def test_norm_without_quantization(zero_centered, width, added):
    for _ in "recorded", "replayed":
        x, residual = k.random(5, 2 * width)[:, :width], k.random(5, width) if added else None
        given = k.random(width), 1e-6, zero_centered
        normed, total = ops.rms_norm(x, residual, *given)
        expected, expected_total = reference.rms_norm(x, residual, *given)
        assert k.worst_row_error(normed, expected) < 2e-3
        assert torch.equal(total, expected_total) if added else total is None
        assert torch.equal(ops.rms_norm(x[3:4], residual[3:4] if added else None, *given)[0], normed[3:4])
    assert ops.rms_norm(x[:0], None, *given)[0].shape == (0, width)


@k.each_dtype
def test_nan_stays_in_its_row_and_is_not_hidden(dtype):
    x, weight = k.random(3, 256), k.random(256)
    clean = ops.rms_norm_quant(x, None, weight, 1e-6, False, dtype)
    x[1, 7] = torch.nan
    q, scale, _, _ = ops.rms_norm_quant(x, None, weight, 1e-6, False, dtype)
    assert scale[1].isnan() and ops.quantize(x, dtype)[1][1].isnan()
    assert torch.equal(q.float()[::2], clean[0].float()[::2]) and torch.equal(scale[::2], clean[1][::2])


@k.each_dtype
@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize(
    ("width", "experts", "zero_centered"),
    [(576, 6, True), (1024, 32, False), *([(2048, 128, False), (7168, 257, True)] if k.ON_GPU else [])],
)
def test_norm_and_router(monkeypatch, dtype, static, width, experts, zero_centered):
    """On either side of the limit, the norm's own outputs have the bits that they have without a router."""
    if not k.ON_GPU:
        monkeypatch.setattr(norm_router, "max_tokens", lambda router: 3)
    router, weight = k.random(experts, width) / width**0.5, k.random(width)
    given = {
        "static_scale": scale_for(static),
        "pre_quant_scale": None if static else k.random(1, width).float(),
    }
    most = norm_router.max_tokens(router)
    for tokens in most + 1, 1, most, most + 1, 0:
        x, residual = (
            k.random(tokens, 2 * width)[:, :width],
            None if zero_centered else k.random(tokens, width),
        )
        arguments = x, residual, weight, 1e-6, zero_centered, dtype
        *outputs, logits = ops.rms_norm_route(*arguments, router, **given)
        assert logits.shape == (tokens, experts)
        if tokens:
            for got, alone in zip(outputs, ops.rms_norm_quant(*arguments, **given), strict=True):
                assert got is alone is None or torch.equal(got.float(), alone.float())
        if 0 < tokens <= most:
            expected = ops.rms_norm_route(*arguments, router, reference=True, **given)[-1]
            assert k.worst_row_error(logits, expected) < 5e-3


@pytest.mark.parametrize(
    ("router_dtype", "logits_dtype", "biased"),
    [(torch.float32, torch.float32, False), (k.MODEL, torch.float32, False), (k.MODEL, k.MODEL, True)],
)
@pytest.mark.parametrize(("width", "experts"), [(576, 6), *([(2880, 32), (4096, 128)] if k.ON_GPU else [])])
def test_float32_and_biased_routers(router_dtype, logits_dtype, biased, width, experts):
    router = (torch.randn(experts, width, device=k.DEVICE) / width**0.5).to(router_dtype)
    given = dict(router_bias=k.random(experts) if biased else None, logits_dtype=logits_dtype)
    for _ in "recorded", "replayed":
        norm = k.random(3, width), k.random(3, width), k.random(width), 1e-6, False, k.INT8
        _, _, normed, _, logits = ops.rms_norm_route(*norm, router, **given)
        expected = reference.float_mm(normed, router, given["router_bias"]).to(logits_dtype)
        # Rounding the router or the logits to 16 bits would show. One input's last bit would not.
        tolerance = torch.finfo(k.MODEL).eps / 16 if logits_dtype == torch.float32 else 5e-3
        assert k.worst_row_error(logits, expected) < tolerance


@pytest.mark.gpu
@pytest.mark.parametrize(("extra", "fused"), [(0, True), (1, False)])
def test_which_batches_route_in_the_norms_kernel(extra, fused):
    router = k.random(128, 2048)
    x = k.random(norm_router.max_tokens(router) + extra, 2048)
    ops.rms_norm_route(x, None, x[0].clone(), 1e-6, False, k.INT8, router)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        ops.rms_norm_route(x, None, x[0].clone(), 1e-6, False, k.INT8, router)
    names = {event.name for event in profile.events()}
    assert ("_norm_and_route" in names, "_quantize_rows" in names) == (fused, not fused)


def test_a_router_that_does_not_fit_is_refused():
    x = k.random(2, 64)
    for router in k.random(4, 32), k.random(4, 64).double(), k.random(64, 4).T:
        with pytest.raises(ValueError, match="the router must be contiguous"):
            ops.rms_norm_route(x, None, x[0], 1e-6, False, k.INT8, router)
    for bias in k.random(3), k.random(8)[::2], k.random(4).double():
        with pytest.raises(ValueError, match="the router's bias must be contiguous"):
            ops.rms_norm_route(x, None, x[0], 1e-6, False, k.INT8, k.random(4, 64), router_bias=bias)


@k.needs_fp8
@pytest.mark.parametrize("shape", [(1, 128), (37, 384), (2, 3, 7168)])
@pytest.mark.parametrize("added", [False, True])
def test_norm_in_blocks(shape, added):
    """CUTLASS reads the scales with the tokens adjacent."""
    sizes = 2.0 ** torch.arange(shape[-1], device=k.DEVICE).div(128, rounding_mode="floor").remainder(5)
    arguments = (
        k.random(*shape),
        k.random(*shape) if added else None,
        (k.random(shape[-1]) * sizes).to(k.MODEL),
    )
    q, scales, normed, total = ops.rms_norm_quant_blocks(*arguments, 1e-6, added)
    _, reference_scales, expected, expected_total = ops.rms_norm_quant_blocks(
        *arguments, 1e-6, added, reference=True
    )
    assert k.worst_row_error(normed, expected) < 0.01 and (
        total is None or torch.equal(total, expected_total)
    )
    wanted, wanted_scales = reference.quantize(normed.view(-1, shape[-1] // 128, 128), k.FP8)
    assert torch.equal(q.float().view(wanted.shape), wanted.float()) and torch.equal(
        scales, wanted_scales[..., 0]
    )
    assert scales.T.is_contiguous() and reference_scales.T.is_contiguous()
    torch.testing.assert_close(scales, reference_scales, rtol=0.02, atol=0)
