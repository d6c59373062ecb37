import pytest
import torch

from tests.support import kernels as k
from vllm_w4a8.kernels import backends, reference
from vllm_w4a8.kernels.cuda import routing as cuda_routing
from vllm_w4a8.kernels.moe import RouterLogits, Scoring, TopK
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
        block_counts=torch.full((slots + experts,), -7, dtype=torch.int16, device=k.DEVICE),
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
    assert not sorted_tokens.tiles[0, 2:].any()  # the GEMMs' claims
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


@pytest.mark.parametrize(("tokens", "top_k", "experts"), [(150, 2, 3), (60, 6, 160), (41, 8, 50)])
def test_a_large_batch_is_counted_before_it_is_sorted(monkeypatch, tokens, top_k, experts):
    monkeypatch.setattr(cuda_routing, "RECOUNTED_BLOCKS", 1)
    routing = RouterLogits(
        torch.randn(tokens, experts, device=k.DEVICE), top_k, True, padding_of(tokens, True)
    )
    chosen = reference.top_k(routing)
    for given in routing, chosen:
        sorted_tokens = unsorted(tokens * top_k, experts, 48)
        backends.AMPERE.sort(given, sorted_tokens, None, None)
        assert_sorted(sorted_tokens, chosen)
        assert sorted_tokens.block_counts.clamp(min=0).sum() == (chosen.ids >= 0).sum()


def check_top_k(routing):
    """Every CUDA back end has the same kernels."""
    sorted_tokens = unsorted(routing.shape[0] * routing.top_k, routing.logits.shape[1], 32)
    backends.AMPERE.sort(routing, sorted_tokens, None, None)
    assert_sorted(sorted_tokens, reference.top_k(routing))


def batches(on_gpu):
    """Tokens, and whether to renormalize. Beyond 32 tokens, top-k is a kernel of its own."""
    return (
        [(1, True), (9, False), (32, True), (33, False), (on_gpu, True)]
        if k.ON_GPU
        else [(5, True), (33, False)]
    )


def padding_of(tokens, wanted):
    return torch.arange(tokens, device=k.DEVICE) % 5 == 4 if wanted else None


def slow(*case):
    return pytest.param(*case, marks=k.slow_without_a_gpu)


@pytest.mark.parametrize("dtype", [torch.bfloat16, slow(torch.float16), slow(torch.float32)])
@pytest.mark.parametrize(("experts", "top_k"), [slow(8, 2), (128, 8), slow(40, 32), slow(896, 22)])
def test_top_k(dtype, experts, top_k):
    for tokens, renormalize in batches(2000):
        logits = (torch.randn(tokens, experts, device=k.DEVICE) * 8).round().div(4).to(dtype)  # full of ties
        check_top_k(RouterLogits(logits, top_k, renormalize, padding_of(tokens, renormalize)))


FLOAT, BFLOAT = torch.float32, torch.bfloat16


@pytest.mark.parametrize(
    ("experts", "top_k", "scoring", "dtype", "bias_dtype"),
    [
        (256, 8, Scoring("sigmoid", 8, 4, 2.5), FLOAT, FLOAT),  # DeepSeek-V3
        (160, 6, Scoring("softmax", 8, 3, 16.0), BFLOAT, None),  # DeepSeek-V2, whose groups straddle the warp
        slow(128, 8, Scoring("sigmoid"), FLOAT, FLOAT),  # GLM-4.5-Air
        slow(256, 6, Scoring("sqrtsoftplus", scale=1.5), FLOAT, FLOAT),  # DeepSeek-V4
        slow(896, 16, Scoring("sigmoid", scale=2.8), FLOAT, BFLOAT),
        slow(64, 6, Scoring("softmax"), torch.float16, torch.float16),
        slow(48, 5, Scoring("sigmoid"), BFLOAT, None),
        slow(64, 4, Scoring("softmax", 32, 3), FLOAT, FLOAT),
        slow(300, 8, Scoring("sigmoid", 3, 1), BFLOAT, BFLOAT),
    ],
)
def test_top_k_by_scores(experts, top_k, scoring, dtype, bias_dtype):
    """The inputs are the same on any card, since a near tie could go either way."""
    bias = bias_dtype and (torch.randn(experts) / (100 if scoring.function == "softmax" else 8)).to(
        k.DEVICE, bias_dtype
    )
    for tokens, renormalize in batches(100):
        logits = (torch.randn(tokens, experts) * 1.5).to(k.DEVICE, dtype)
        check_top_k(RouterLogits(logits, top_k, renormalize, padding_of(tokens, renormalize), scoring, bias))


@pytest.mark.parametrize("dtype", [BFLOAT, slow(FLOAT)])
def test_top_k_with_a_scale_for_each_expert(dtype):
    scales = (torch.rand(72, device=k.DEVICE) + 0.5).to(dtype)
    for tokens, renormalize in batches(100):
        logits = torch.randn(tokens, 72, device=k.DEVICE)
        check_top_k(RouterLogits(logits, 8, renormalize, expert_scales=scales))


def test_ties_go_to_the_lowest_group_and_expert_and_scores_may_vanish():
    logits = torch.tensor([[50.0], [0.0], [-200.0]], device=k.DEVICE).repeat(1, 40)
    routing = RouterLogits(logits, 7, True, None, Scoring("sigmoid", 8, 2), logits.new_full((40,), -3.0))
    chosen = reference.top_k(routing)
    assert chosen.ids.tolist() == [list(range(7))] * 3 and chosen.weights.sum(1).round().tolist() == [1, 1, 0]
    check_top_k(routing)


@pytest.mark.parametrize(
    ("scoring", "bias", "message"),
    [
        (Scoring("tanh"), None, "cannot choose 3 of 8"),
        (Scoring(groups=3), None, "cannot choose 3 of 8"),
        (Scoring(groups=4), None, "cannot choose 3 of 8"),
        (Scoring(), torch.zeros(7), "not a bias for each of 8"),
        (Scoring(), torch.zeros(8, dtype=torch.float64), "not a bias for each of 8"),
    ],
)
def test_a_router_that_cannot_work_is_refused(scoring, bias, message):
    with pytest.raises(ValueError, match=message):
        RouterLogits(torch.zeros(2, 8), 3, True, None, scoring, bias).contiguous()
