import json
from dataclasses import replace

import pytest
import torch
import triton

from tests.support import kernels as k
from vllm_w4a8.kernels import ops, plans, reference, tuner, tuning_files
from vllm_w4a8.kernels.hopper import direct, gemm
from vllm_w4a8.kernels.routing import Logits
from vllm_w4a8.kernels.tiles import HOPPER_TILES, TRITON_TILES, TritonTile
from vllm_w4a8.kernels.tuning_files import Entry
from vllm_w4a8.kernels.weights import WeightFormat


def form(experts, rows, columns, backend, gated=False):
    return WeightFormat(experts, rows, columns, 128, torch.int8, gated, backend, False, 0.0)


@pytest.fixture
def tuning_file(tmp_path, monkeypatch):
    monkeypatch.setenv("W4A8_TUNING_FILE", str(tmp_path / "new" / "tuned.json"))
    return tuning_files.user_file()


@pytest.mark.parametrize("backends", [("hopper", "hopper"), ("triton", "triton"), ("hopper", "triton")])
@pytest.mark.parametrize(("experts", "hidden", "width"), [(1, 128, 64), (8, 4096, 14336), (896, 3584, 96)])
def test_every_batch_gets_a_plan_that_fits(backends, experts, hidden, width):
    both = form(experts, 2 * width, hidden, backends[0], True), form(experts, hidden, width, backends[1])
    for layer in both, both[1:]:
        for rows in (1, 2, 17, 100, 1000, 10**6):
            plan = plans.estimate(rows, layer, 132)
            assert plan.tile_rows % 16 == 0
            for tile, weight in zip(plan.tiles, layer, strict=True):
                assert tile.fits(weight) and 0 < plan.tile_rows <= tile.tokens


def test_fp8_sums_can_be_kept_whole(tuning_file, monkeypatch):
    """Integer sums are exact in any order, so INT8 keeps its split."""
    tuned, untuned = (replace(form(1, rows, 8192, "hopper"), dtype=k.FP8) for rows in (320, 384))
    split = next(tile for tile in HOPPER_TILES if tile.split > 1)
    tuning_files.add(tuning_file, tuning_files.key((tuned,), k.DEVICE), [Entry(1, (split,))])
    monkeypatch.setattr(plans, "multiprocessors", lambda device: 132)
    monkeypatch.setattr(plans, "_splits_k", True)  # so that it is put back

    def splits():
        forms = tuned, untuned, form(1, 384, 8192, "hopper")
        return [plans.choose(1, (one,), k.DEVICE).tiles[0].split > 1 for one in forms]

    assert splits() == [True, True, True]
    plans.forbid_split_k()
    assert splits() == [False, False, True]
    assert all(replace(tile, split=1) in HOPPER_TILES for tile in HOPPER_TILES)


def test_a_tuning_file_of_version_1_decides(tuning_file):
    layer, small, large = (form(1, 192, 384, "triton"),), TritonTile(32, 64, 4, 2), TRITON_TILES[-1]
    entry = {"rows": 20, "tiles": [{"kind": "triton", "tokens": 32, "channels": 64, "warps": 4, "stages": 2}]}
    key = tuning_files.key(layer, k.DEVICE)
    assert key.endswith(" int8 triton:1x192x384/128")
    tuning_file.parent.mkdir()
    tuning_file.write_text(json.dumps({"version": 1, "layers": {key: [entry], "other": [entry]}}))
    tuning_files.add(tuning_file, key, [*tuning_files.read(tuning_file)[key], Entry(64, (large,))])
    assert [plans.choose(rows, layer, k.DEVICE).tiles for rows in (1, 20, 21, 999)] == [(small,)] * 2 + [
        (large,)
    ] * 2
    assert tuning_files.read(tuning_file)["other"] == [Entry(20, (small,))]


@pytest.mark.parametrize(
    "text", ["{", "[]", '{"version": 2}', '{"version": 1, "layers": {"a": [{"rows": 1}]}}']
)
def test_a_damaged_tuning_file_is_named_and_kept(tmp_path, text):
    (path := tmp_path / "tuned.json").write_text(text)
    with pytest.raises(ValueError, match=r"cannot use the tuning file .*tuned\.json"):
        tuning_files.add(path, "key", [])
    assert path.read_text() == text


def test_the_shipped_table_names_only_tested_tiles():
    entries = [entry for layer in tuning_files.read(tuning_files.SHIPPED).values() for entry in layer]
    assert entries and {tile for entry in entries for tile in entry.tiles} <= {*HOPPER_TILES, *TRITON_TILES}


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
        ops.moe(x, None, *weights, reference.choose(Logits(x[:, :count], 2, True)), torch.empty_like(x))
        ops.linear(*ops.quantize(x, k.INT8), linear, None, k.MODEL)
        ops.rms_norm_route(x, x.clone(), router[0].clone(), 1e-6, False, k.INT8, router)

    def loads():
        return [module._kernel.cache_info().misses for module in (gemm, direct)]

    run(first)
    loaded, compiled = loads(), []
    monkeypatch.setattr(
        triton.knobs.runtime, "jit_post_compile_hook", lambda **call: compiled.append(call["repr"])
    )
    for tokens in (1, 3, 16, 33, 100, 5000):
        run(tokens)
    assert (loads(), compiled) == (loaded, [])


@pytest.mark.gpu
def test_the_tuner_covers_every_batch_size():
    layer = (k.prepare(k.random_weight(256, 512), k.INT8, "triton").format,)
    entries = list(tuner.tune(layer))
    assert [entry.rows for entry in entries] == list(tuner.TOKENS)
    assert all(entry.tiles[0] in TRITON_TILES for entry in entries)
