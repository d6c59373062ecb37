import pytest
import torch

from tests.support import kernels as k
from vllm_w4a8.kernels import reference
from vllm_w4a8.kernels.hopper import route as hopper
from vllm_w4a8.kernels.portable import route as portable
from vllm_w4a8.kernels.routing import Chosen, Logits, Schedule, most_tiles


def empty_schedule(slots, experts, tile_rows):
    tiles = torch.full((1 + most_tiles(slots, experts, tile_rows), 4), -7, dtype=torch.int32, device=k.DEVICE)
    positions, sources, ids = torch.full((3, slots), -7, dtype=torch.int32, device=k.DEVICE)
    row_weights, weights = torch.full((2, slots), torch.nan, device=k.DEVICE)
    return Schedule(experts, tile_rows, tiles, positions, sources, row_weights, Chosen(ids, weights))


def assert_sorted(schedule, chosen):
    ids, weights, positions = chosen.ids.flatten(), chosen.weights.flatten(), schedule.positions.long()
    used = ids >= 0
    rows, tokens = positions[used], used.nonzero()[:, 0] // chosen.shape[1]
    assert (positions[~used] == -1).all() and sorted(rows.tolist()) == list(range(len(rows)))
    assert torch.equal(schedule.sources[rows].long(), tokens)
    torch.testing.assert_close(schedule.row_weights[rows], weights[used], rtol=1e-5, atol=0)
    tiles = schedule.tiles[1 : 1 + schedule.tiles[0, 0]].long()
    owners, firsts, counts, _ = tiles[tiles[:, 1].argsort()].T
    assert ((counts > 0) & (counts <= schedule.tile_rows)).all()
    assert (
        torch.equal(firsts, counts.cumsum(0) - counts) and counts.sum() == len(rows) == schedule.tiles[0, 1]
    )
    assert torch.equal(owners.repeat_interleave(counts)[rows], ids[used].long())
    assert len(counts) == (-(-ids[used].bincount() // schedule.tile_rows)).sum()


@k.each_backend
@pytest.mark.parametrize(
    ("tokens", "top_k", "experts", "tile_rows"),
    [
        (1, 8, 128, 16),
        (150, 2, 3, 48),
        (60, 6, 160, 16),
        pytest.param(9001, 10, 896, 160, marks=pytest.mark.gpu),
    ],
)
def test_sort(backend, tokens, top_k, experts, tile_rows):
    ids = (torch.rand(tokens, top_k, device=k.DEVICE) ** 2 * (experts + 1)).int() - 1
    chosen = Chosen(ids, torch.rand(ids.shape, device=k.DEVICE))
    schedule = empty_schedule(ids.numel(), experts, tile_rows)
    if backend == "hopper":
        hopper.run(chosen, schedule, None, None)
    else:
        portable.run(chosen, schedule, None, None)
    assert_sorted(schedule, chosen)


@k.needs_hopper
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize(("experts", "top_k"), [(8, 2), (128, 8), (40, 32), (896, 22)])
def test_top_k(dtype, experts, top_k):
    for tokens, renormalize in [(1, True), (9, False), (32, True), (33, False), (2000, True)]:
        logits = (torch.randn(tokens, experts, device=k.DEVICE) * 8).round().div(4).to(dtype)  # full of ties
        padding = torch.arange(tokens, device=k.DEVICE) % 5 == 4 if renormalize else None
        routing = Logits(logits, top_k, renormalize, padding)
        schedule = empty_schedule(tokens * top_k, experts, 32)
        hopper.run(routing, schedule, None, None)
        assert_sorted(schedule, reference.choose(routing))
