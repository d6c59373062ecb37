from dataclasses import replace
from itertools import product

import pytest
import torch
import triton

from tests.support import kernels as k
from vllm_w4a8.kernels import backends, ops, reference
from vllm_w4a8.kernels.cuda import gemm as cuda_gemm
from vllm_w4a8.kernels.cuda import moe_decode
from vllm_w4a8.kernels.gemm import dense, dispatch
from vllm_w4a8.kernels.moe import RouterLogits
from vllm_w4a8.kernels.runtime import launch_cache
from vllm_w4a8.kernels.tuning import files, plans
from vllm_w4a8.kernels.tuning.files import Entry
from vllm_w4a8.kernels.weights import KernelWeight


@pytest.fixture
def tuning_file(tmp_path, monkeypatch):
    monkeypatch.setenv("W4A8_TUNING_FILE", str(tmp_path / "new" / "tuned.json"))
    return files.user_file()


@pytest.mark.parametrize(
    "names", [*zip(backends.ON_GPU, backends.ON_GPU, strict=True), ("hopper", "triton"), ("triton", "ampere")]
)
@pytest.mark.parametrize(("experts", "hidden", "width"), [(1, 128, 64), (8, 4096, 14336), (896, 3584, 96)])
def test_every_batch_gets_a_plan_that_fits(names, experts, hidden, width):
    both = (
        k.weight_format(experts, 2 * width, hidden, names[0], gated=True),
        k.weight_format(experts, hidden, width, names[1]),
    )
    for layer in both, both[1:]:
        for rows, card in product((1, 2, 17, 100, 1000, 10**6), k.CARDS.values()):
            plan = plans.estimate(rows, layer, card)
            assert plan.tile_m % 16 == 0
            for tile, weight in zip(plan.tiles, layer, strict=True):
                assert backends.on_gpu(weight).fits(tile, weight) and 0 < plan.tile_m <= tile.m


def test_fp8_sums_can_be_kept_whole(tuning_file, monkeypatch):
    """Integer sums are exact in any order, so INT8 keeps its split."""
    split = next(tile for tile in k.HOPPER_TILES if tile.split_k > 1)
    files.add(
        tuning_file,
        files.key((k.weight_format(1, 320, 8192, "hopper", k.FP8),), k.DEVICE),
        [Entry(1, (split,))],
    )
    monkeypatch.setattr(plans, "card", lambda device: k.CARDS["H100"])

    def splits(batch_invariant):
        cases = (320, k.FP8), (384, k.FP8), (384, k.INT8)  # the first is tuned
        forms = [
            k.weight_format(1, n, 8192, "hopper", dtype, batch_invariant=batch_invariant)
            for n, dtype in cases
        ]
        return [plans.choose(1, (form,), k.DEVICE).tiles[0].split_k > 1 for form in forms]

    assert splits(False) == [True, True, True]
    assert splits(True) == [False, False, True]
    assert splits(False) == [True, True, True]  # as for a later engine in the same process
    assert all(replace(tile, split_k=1) in k.HOPPER_TILES for tile in k.HOPPER_TILES)


def test_batch_invariant_fp8_gives_up_the_decode_kernels():
    def takes(dtype, batch_invariant):
        layer = tuple(
            k.weight_format(8, 256, 256, "hopper", dtype, gated=gated, batch_invariant=batch_invariant)
            for gated in (True, False)
        )
        return backends.HOPPER.decode.takes(1, 2, layer, k.DEVICE)

    assert [takes(k.FP8, True), takes(k.FP8, False), takes(k.INT8, True)] == [False, True, True]


def test_each_layer_loads_its_tiles_once_whatever_became_of_earlier_plans(monkeypatch):
    loaded, q = [], torch.zeros(1, 512, dtype=k.FP8, device=k.DEVICE)
    monkeypatch.setattr(backends.HOPPER, "gemm", lambda gemm, tile: None)
    monkeypatch.setattr(backends.HOPPER, "load_gemm", lambda gemm, tiles: loaded.append(tiles))
    monkeypatch.setattr(dispatch, "_loaded", set())
    forms = [k.weight_format(1, 48, 512, "hopper", k.FP8, batch_invariant=flag) for flag in (True, False)]
    for form in 2 * forms:
        dense.linear(q, q, KernelWeight(q, q, q, form), None, k.MODEL)
        for forget in plans.choose.cache_clear, plans._tuned.cache_clear, launch_cache.forget:
            forget()
    assert loaded == [plans.candidates(form) for form in forms] and loaded[0] != loaded[1]


@pytest.mark.gpu
@k.each_backend
@pytest.mark.parametrize(("first", "count"), [(512, 16), (1, 15)])
def test_nothing_compiles_after_a_layers_first_call(backend, monkeypatch, first, count):
    weights = [k.prepare(k.random_weight(count, 512, 512), k.INT8, backend, gated=True)]
    weights.append(k.prepare(k.random_weight(count, 512, 256), k.INT8, backend))
    linear = k.prepare(k.random_weight(512, 512), k.INT8, backend)
    router = torch.randn(count + first, 512, dtype=k.MODEL, device=k.DEVICE)  # each case has its own shape

    def run(tokens):
        x = torch.randn(tokens, 512, dtype=k.MODEL, device=k.DEVICE)
        ops.moe(
            k.moe_call(x, weights, reference.top_k(RouterLogits(x[:, :count], 2, True)), torch.empty_like(x))
        )
        ops.linear(*ops.quantize(x, k.INT8), linear, None, k.MODEL)
        ops.rms_norm_route(x, x.clone(), router[0].clone(), 1e-6, False, k.INT8, router)

    def loads():
        return [cached.cache_info().misses for cached in (cuda_gemm.kernel, moe_decode._kernel)]

    run(first)
    loaded, compiled = loads(), []
    monkeypatch.setattr(
        triton.knobs.runtime, "jit_post_compile_hook", lambda **call: compiled.append(call["repr"])
    )
    for tokens in (1, 3, 16, 33, 100, 5000):
        run(tokens)
    assert (loads(), compiled) == (loaded, [])
