"""The Ampere GEMM's own ways through its tiles. The tests of all back ends have every tile and format."""

import pytest
import torch

from tests.support import kernels as k
from vllm_w4a8.kernels import backends, reference
from vllm_w4a8.kernels.gemm import dense
from vllm_w4a8.kernels.gemm.problem import Gemm
from vllm_w4a8.kernels.runtime.device import multiprocessors, shared_bytes
from vllm_w4a8.kernels.tuning import plans, sm80
from vllm_w4a8.kernels.tuning.plans import Plan
from vllm_w4a8.kernels.tuning.tiles import AmpereTile

SMALL, WIDE = AmpereTile(16, 4, 1, 1), AmpereTile(128, 8, 2, 1)
SPLIT = AmpereTile(32, 4, 1, 2, split_k=2)


def check(tile, tokens, n, columns):
    """One multiprocessor takes all tiles."""
    weight, (q, scale) = k.random_weight(n, columns, group=64), k.random_rows(tokens, columns, k.INT8)
    out = torch.full((tokens, n), torch.nan, dtype=k.MODEL, device=k.DEVICE)
    gemm = Gemm(
        x=q,
        row_scales=scale,
        weight=k.prepare(weight, k.INT8, "ampere"),
        out=out,
        model_dtype=k.MODEL,
        tile_m=tile.m,
        spare_sms=multiprocessors(k.DEVICE) - 1,
    )
    backends.AMPERE.gemm(gemm, tile)
    assert torch.equal(out, reference.linear(q, scale, k.prepare(weight, k.INT8, "reference"), None, k.MODEL))


@pytest.mark.parametrize(
    ("tile", "tokens", "n", "columns"),
    [
        pytest.param(SMALL, 17 * 16 - 5, 80, 48, id="over 32 tiles, with the copies several ahead"),
        pytest.param(SMALL, 19, 16, 1168, id="the stages go round within a tile"),
        pytest.param(SPLIT, 67, 48, 272, id="one set has a step fewer"),
        pytest.param(WIDE, 128 + 35, 208, 144, id="two stages, and two heights"),
    ],
)
def test_a_thread_block_that_takes_tile_after_tile(tile, tokens, n, columns):
    check(tile, tokens, n, columns)


@pytest.mark.parametrize(
    ("dtype", "features"),
    [
        pytest.param(k.INT8, dict(group="mxfp4", activation=k.OAI, biased=True), id="gpt-oss"),
        pytest.param(k.FP8, dict(group=32), id="fp8", marks=k.needs_fp8),
    ],
)
def test_experts(dtype, features):
    layer = k.Layer("ampere", dtype, count=2, hidden=144, width=48, **features)
    layer.check(*layer.inputs(20), AmpereTile(32, 4, 2, 3))


@k.needs_hopper
@pytest.mark.parametrize("group", [32, 64, 128, *k.FP4_TYPES])
def test_int8_has_the_bits_of_the_hopper_back_end(group):
    results = []
    for backend in "hopper", "ampere":
        torch.manual_seed(0)
        layer = k.Layer(backend, count=24, hidden=1040, width=528, group=group)
        results.append([layer.check(*layer.inputs(tokens)) for tokens in (1, 40, 1500)])
    assert all(map(torch.equal, *results))


@pytest.mark.gpu
def test_a_large_weight_is_shared_among_tiles_of_m():
    weight, (q, scale) = k.random_weight(4112, 4112), k.random_rows(11 * 16 + 3, 4112, k.INT8)
    actual = dense.linear(q, scale, k.prepare(weight, k.INT8, "ampere"), None, k.MODEL, Plan(16, (SMALL,)))
    assert torch.equal(
        actual, reference.linear(q, scale, k.prepare(weight, k.INT8, "reference"), None, k.MODEL)
    )


@pytest.mark.parametrize("capability", [80, 86, 89, 120])
def test_every_tile_fits_every_card(capability):
    limit = shared_bytes(capability)
    for tile in k.AMPERE_TILES:
        for room in (1, limit), (2, limit), (4, limit):
            assert tile.can_build() and tile.stages(*room) >= 2
            assert tile.resident(*room) * (tile.shared_bytes(*room) + 1024) <= limit + 1024


def test_tiles_follow_the_card():
    narrow = (k.weight_format(1, 4096, 14336, "ampere"),)
    a100 = k.CARDS["A100"]
    (many,), (few,) = (plans.estimate(256, narrow, a100._replace(multiprocessors=n)).tiles for n in (256, 16))
    assert many.m * many.n < few.m * few.n
    assert plans.estimate(1, narrow, a100).tiles[0].split_k > 1


def test_the_decode_kernels_limit_follows_the_cards_rates():
    """They repeat an expert's dequantizing for each token, and some of its reads."""
    layer = k.weight_format(128, 1536, 2048, "ampere", gated=True), k.weight_format(128, 2048, 768, "ampere")
    card = k.CARDS["A100"]
    slower = card._replace(megahertz=card.megahertz / 2), card._replace(bytes_per_microsecond=0.25e6)
    most, *fewer = (
        sum(sm80.decode_is_faster(n, 8, 128, layer, each) for n in range(1, 40)) for each in (card, *slower)
    )
    assert all(0 < tokens < most for tokens in fewer)
