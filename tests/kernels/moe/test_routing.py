import pytest
import torch

from tests.support import kernels as k
from vllm_w4a8.kernels import backends, reference
from vllm_w4a8.kernels.moe import RouterLogits, TopK
from vllm_w4a8.kernels.moe.routing import SortedTokens, max_tiles


def unsorted(slots, experts, tile_m):
    tiles = torch.full((1 + max_tiles(slots, experts, tile_m), 4), -7, dtype=torch.int32, device=k.DEVICE)
    positions, sources, ids = torch.full((3, slots), -7, dtype=torch.int32, device=k.DEVICE)
    row_weights, weights = torch.full((2, slots), torch.nan, device=k.DEVICE)
    return SortedTokens(
        experts=experts,
        tile_m=tile_m,
        tiles=tiles,
        positions=positions,
        sources=sources,
        row_weights=row_weights,
        top_k=TopK(ids, weights),
    )


def assert_sorted(sorted_tokens, chosen):
    ids, weights, positions = chosen.ids.flatten(), chosen.weights.flatten(), sorted_tokens.positions.long()
    used = ids >= 0
    rows, tokens = positions[used], used.nonzero()[:, 0] // chosen.shape[1]
    assert (positions[~used] == -1).all() and sorted(rows.tolist()) == list(range(len(rows)))
    assert torch.equal(sorted_tokens.sources[rows].long(), tokens)
    torch.testing.assert_close(sorted_tokens.row_weights[rows], weights[used], rtol=1e-5, atol=0)
    tiles = sorted_tokens.tiles[1 : 1 + sorted_tokens.tiles[0, 0]].long()
    owners, firsts, counts, _ = tiles[tiles[:, 1].argsort()].T
    assert ((counts > 0) & (counts <= sorted_tokens.tile_m)).all()
    assert (
        torch.equal(firsts, counts.cumsum(0) - counts)
        and counts.sum() == len(rows) == sorted_tokens.tiles[0, 1]
    )
    assert torch.equal(owners.repeat_interleave(counts)[rows], ids[used].long())
    assert len(counts) == (-(-ids[used].bincount() // sorted_tokens.tile_m)).sum()


@k.each_backend
@pytest.mark.parametrize(
    ("tokens", "top_k", "experts", "tile_m"),
    [
        (1, 8, 128, 16),
        (150, 2, 3, 48),
        (60, 6, 160, 16),
        pytest.param(9001, 10, 896, 160, marks=pytest.mark.gpu),
    ],
)
def test_sort(backend, tokens, top_k, experts, tile_m):
    ids = (torch.rand(tokens, top_k, device=k.DEVICE) ** 2 * (experts + 1)).int() - 1
    chosen = TopK(ids, torch.rand(ids.shape, device=k.DEVICE))
    sorted_tokens = unsorted(ids.numel(), experts, tile_m)
    backends.ON_GPU[backend].sort(chosen, sorted_tokens, None, None)
    assert_sorted(sorted_tokens, chosen)


@k.needs_hopper
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize(("experts", "top_k"), [(8, 2), (128, 8), (40, 32), (896, 22)])
def test_top_k(dtype, experts, top_k):
    for tokens, renormalize in [(1, True), (9, False), (32, True), (33, False), (2000, True)]:
        logits = (torch.randn(tokens, experts, device=k.DEVICE) * 8).round().div(4).to(dtype)  # full of ties
        padding = torch.arange(tokens, device=k.DEVICE) % 5 == 4 if renormalize else None
        routing = RouterLogits(logits, top_k, renormalize, padding)
        sorted_tokens = unsorted(tokens * top_k, experts, 32)
        backends.HOPPER.sort(routing, sorted_tokens, None, None)
        assert_sorted(sorted_tokens, reference.top_k(routing))
