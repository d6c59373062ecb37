import pytest
import torch

from tests.support import kernels as k
from vllm_w4a8.kernels import ops, reference
from vllm_w4a8.kernels.gemm import dense
from vllm_w4a8.kernels.tuning.plans import Plan


def run(weight, dtype, tile, tokens, tile_m=None, exact=False, model=k.MODEL):
    q, scale = k.random_rows(tokens, weight.columns, dtype)
    prepared = k.prepare(weight, dtype, k.backend_of(tile))
    assert prepared.format.exact == exact
    actual = dense.linear(q, scale, prepared, None, model, Plan(tile_m or tile.m, (tile,)))
    expected = reference.linear(q, scale, k.prepare(weight, dtype, "reference"), None, model)
    if dtype == k.INT8:
        assert torch.equal(actual, expected)
    else:  # Hopper adds FP8 products with fewer bits than float32 has
        assert k.worst_row_error(actual, expected) < 6e-3


@k.each_tile
@k.each_dtype
@pytest.mark.parametrize("group", [32, 64, 128, *k.FP4_TYPES])
def test_every_tile(tile, dtype, group):
    """Rows, columns and tokens all end in a partial tile. On a GPU the pipeline of stages goes round."""
    weight = k.random_weight(*((2064, 2896) if k.ON_GPU else (80, 128 * tile.split_k + 80)), group=group)
    for rows in range(16, tile.m + 1, 16) if k.ON_GPU else [tile.m]:
        run(weight, dtype, tile, (21 if k.ON_GPU else 1) * rows + 3, rows)


@k.each_triton_tile
@k.each_dtype
@pytest.mark.parametrize("group", [32, 64, 128, *k.FP4_TYPES])
def test_exact_scales(tile, dtype, group):
    if group not in (64, 128) and tile.m == 128:
        pytest.skip("no plan has this tile for such a weight")
    run(k.random_weight(80, 2048 if k.ON_GPU else 256, group=group, uneven=True), dtype, tile, 19, exact=True)


@k.each_tile
def test_float16_and_whole_blocks(tile):
    run(k.random_weight(128, 512, zeros=False), k.INT8, tile, 5, model=torch.float16)


@k.each_dtype
@pytest.mark.parametrize(("rows", "columns"), [(1, 40), (33, 171)])
@pytest.mark.parametrize("group", [128, *k.FP4_TYPES])
def test_odd_shapes(dtype, rows, columns, group):
    run(k.random_weight(rows, columns, group=group), dtype, k.TRITON_TILES[0], 3)


@k.each_backend
@k.each_dtype
@pytest.mark.parametrize("group", [128, *k.FP4_TYPES])
def test_bias_static_scale_and_batch_dimensions(backend, dtype, group):
    weight, bias = k.random_weight(96, 256, group=group), torch.randn(96, device=k.DEVICE).to(k.MODEL)
    x = torch.randn(2, 3, 256, device=k.DEVICE).to(k.MODEL)
    q, scale = ops.quantize(x, dtype, torch.tensor([0.03], device=k.DEVICE))
    actual = ops.linear(q, scale, k.prepare(weight, dtype, backend), bias, k.MODEL)
    expected = ops.linear(q, scale, k.prepare(weight, dtype, "reference"), bias, k.MODEL)
    assert k.worst_row_error(actual, expected) < 4e-3
    assert k.worst_row_error(actual.float(), x.float() @ weight.dequantize().T + bias) < 0.06


@k.each_backend
def test_no_tokens(backend):
    weight = k.prepare(k.random_weight(64, 128), k.INT8, backend)
    q, scale = ops.quantize(torch.empty(0, 128, dtype=k.MODEL, device=k.DEVICE), k.INT8)
    out = ops.linear(q, scale, weight, None, k.MODEL)
    assert (out.shape, out.dtype) == ((0, 64), k.MODEL)


def test_wrong_input_is_refused():
    weight = k.prepare(k.random_weight(64, 128), k.INT8, "triton")
    with pytest.raises(ValueError, match=r"rows of 128, not torch\.int8 of 64"):
        ops.linear(*k.random_rows(2, 64, k.INT8), weight, None, k.MODEL)
    with pytest.raises(ValueError, match="activation scale"):
        ops.linear(k.random_rows(2, 128, k.INT8)[0], torch.ones(3, device=k.DEVICE), weight, None, k.MODEL)
