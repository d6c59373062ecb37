from pathlib import Path

import pytest

from tests.support import kernels as k
from vllm_w4a8.kernels.tuning import files, plans
from vllm_w4a8.kernels.tuning.tiles import HopperTile, TritonTile

VERSION_1 = Path(__file__).parents[1] / "data/tuned_v1.json"  # as the first release wrote it


def test_a_file_of_version_1_gives_its_tiles_to_its_layers(monkeypatch):
    monkeypatch.setenv("W4A8_TUNING_FILE", str(VERSION_1))
    monkeypatch.setattr(files, "capability", lambda device: 90)
    monkeypatch.setattr(files, "multiprocessors", lambda device: 114)
    linear = (k.weight_format(1, 192, 384, "triton"),)
    small, large = TritonTile(m=32, n=64, warps=4, stages=2), TritonTile(m=128, n=256, warps=8, stages=3)
    chosen = [plans.choose(m, linear, k.DEVICE).tiles for m in (1, 20, 21, 999)]
    assert chosen == [(small,), (small,), (large,), (large,)]
    experts = (
        k.weight_format(8, 512, 1024, "hopper", k.FP8, 64, gated=True),
        k.weight_format(8, 1024, 256, "hopper", k.FP8, 32, exact=True),
    )
    assert plans.choose(2, experts, k.DEVICE).tiles == (
        HopperTile(m=16, warp_groups=1, frags_n=2, gather_warps=7, ctas_per_sm=3, split_k=4),
        TritonTile(m=16, n=64, warps=4, stages=5),
    )


def test_tiles_for_groups_of_128_serve_smaller_groups_that_have_none(monkeypatch):
    monkeypatch.setenv("W4A8_TUNING_FILE", str(VERSION_1))
    monkeypatch.setattr(files, "capability", lambda device: 90)
    monkeypatch.setattr(files, "multiprocessors", lambda device: 114)
    linear = (k.weight_format(1, 192, 384, "triton", k.INT8, 64),)
    assert plans.choose(1, linear, k.DEVICE).tiles == (TritonTile(m=32, n=64, warps=4, stages=2),)


def test_layers_are_added_in_the_words_of_version_1(tmp_path):
    for key, entries in files.read(VERSION_1).items():
        files.add(path := tmp_path / "new" / "tuned.json", key, entries)
    assert path.read_text() == VERSION_1.read_text()


def test_the_default_path(monkeypatch):
    monkeypatch.delenv("W4A8_TUNING_FILE", raising=False)
    assert files.user_file() == Path.home() / ".config/vllm-w4a8/tuned.json"


@pytest.mark.parametrize(
    "text", ["{", "[]", '{"version": 2}', '{"version": 1, "layers": {"a": [{"rows": 1}]}}']
)
def test_a_damaged_tuning_file_is_named_and_kept(tmp_path, text):
    (path := tmp_path / "tuned.json").write_text(text)
    with pytest.raises(ValueError, match=r"cannot use the tuning file .*tuned\.json"):
        files.add(path, "key", [])
    assert path.read_text() == text


@pytest.mark.parametrize(("card", "first"), [("H100", files.SHIPPED), ("H200", files.SHIPPED_H200)])
def test_an_h200_has_tiles_of_its_own_after_the_users(monkeypatch, tmp_path, card, first):
    monkeypatch.setenv("W4A8_TUNING_FILE", str(tmp_path / "none.json"))
    monkeypatch.setattr(files, "card", lambda device: k.CARDS[card])
    h100, h200 = files.read(files.SHIPPED), files.read(files.SHIPPED_H200)
    both, only_h100 = min(h200), min(h100.keys() - h200.keys())
    assert [files.look_up(key, k.DEVICE)[1] for key in (both, only_h100)] == [first, files.SHIPPED]
    files.add(users := tmp_path / "tuned.json", both, h100[both])
    monkeypatch.setenv("W4A8_TUNING_FILE", str(users))
    assert files.look_up(both, k.DEVICE) == (h100[both], users)


@pytest.mark.parametrize("path", [files.SHIPPED, files.SHIPPED_H200], ids=lambda path: path.name)
def test_the_shipped_tables_name_only_tested_tiles(path):
    entries = [entry for layer in files.read(path).values() for entry in layer]
    assert entries and {tile for entry in entries for tile in entry.tiles} <= {
        *k.HOPPER_TILES,
        *k.AMPERE_TILES,
        *k.TRITON_TILES,
    }
