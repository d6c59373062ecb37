"""Which experts each token visits, and the order in which the GEMMs take those visits."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

_FLOATS = torch.float32, torch.bfloat16, torch.float16


@dataclass(frozen=True)
class TopK:
    """A finished routing. An id that is out of range, such as -1, adds nothing to its token."""

    ids: Tensor  # int32 or int64 [tokens, top_k]
    weights: Tensor  # [tokens, top_k]

    @property
    def shape(self) -> tuple[int, int]:
        return self.ids.shape[0], self.ids.shape[1]

    def contiguous(self) -> "TopK":
        """The same, as the kernels read it. vLLM's routers need no copy for that."""
        if self.ids.shape != self.weights.shape or self.ids.is_floating_point() or self.ids.itemsize < 4:
            raise ValueError(
                f"{self.ids.dtype} {tuple(self.ids.shape)} are not 32- or 64-bit expert ids for router "
                f"weights of shape {tuple(self.weights.shape)}"
            )
        ids, weights = self.ids.contiguous(), self.weights.float().contiguous()
        return self if ids is self.ids and weights is self.weights else TopK(ids, weights)


SCORES = ("softmax", "sigmoid", "sqrtsoftplus")
MAX_GROUPS = 32  # a lane of a warp each


@dataclass(frozen=True)
class Scoring:
    """How logits become choices and their weights; see `reference.top_k`."""

    function: str = "softmax"
    groups: int = 1  # of consecutive experts
    top_groups: int = 1  # among which a token chooses
    scale: float = 1.0  # of the weights, at the end

    def is_plain(self, biased: bool) -> bool:
        """The largest logits are then the choices."""
        return self == SOFTMAX and not biased

    def suits(self, experts: int, top_k: int) -> bool:
        size, rest = divmod(experts, max(self.groups, 1))
        grouped = 0 < self.top_groups <= self.groups <= MAX_GROUPS and not rest
        grouped = grouped and (size > 1 or self.groups == 1)
        return self.function in SCORES and grouped and 0 < top_k <= self.top_groups * size


SOFTMAX = Scoring()


@dataclass(frozen=True)
class RouterLogits:
    """A routing still to be made: the `top_k` best scores, with ties going to the lowest id."""

    logits: Tensor  # [tokens, experts]
    top_k: int
    renormalize: bool  # the chosen weights are scaled to sum to one
    padding: Tensor | None = None  # bool [tokens]: rows that get no expert
    scoring: Scoring = SOFTMAX
    bias: Tensor | None = None  # [experts]: added to the scores for choosing, and not for weighting
    expert_scales: Tensor | None = None  # [experts]: they multiply the weights, at the end

    @property
    def shape(self) -> tuple[int, int]:
        return self.logits.shape[0], self.top_k

    @property
    def plain(self) -> bool:
        return self.scoring.is_plain(self.bias is not None)

    def contiguous(self) -> "RouterLogits":
        experts, vectors = self.logits.shape[1], {"bias": self.bias, "scale": self.expert_scales}
        if not self.scoring.suits(experts, self.top_k):
            raise ValueError(f"cannot choose {self.top_k} of {experts} experts by {self.scoring}")
        if self.padding is not None and (self.padding.shape != self.shape[:1] or self.padding.itemsize != 1):
            raise ValueError(f"{self.padding.dtype} {tuple(self.padding.shape)} is not a flag for each token")
        for name, given in vectors.items():
            if given is not None and (given.shape != (experts,) or given.dtype not in _FLOATS):
                raise ValueError(
                    f"{given.dtype} {tuple(given.shape)} is not a {name} for each of {experts} experts"
                )
        if self.logits.stride(1) == 1 and all(v is None or v.is_contiguous() for v in vectors.values()):
            return self
        bias, scales = (None if given is None else given.contiguous() for given in vectors.values())
        return replace(self, logits=self.logits.contiguous(), bias=bias, expert_scales=scales)


Routing = TopK | RouterLogits


@dataclass(kw_only=True, slots=True)
class SortedTokens:
    """The (token, choice) slots as rows, sorted by expert with no gaps, and cut into tiles.

    An expert's rows are shared evenly among its tiles, in units of 16. The order within an expert may differ
    from run to run, and no result depends on it.
    """

    experts: int
    tile_m: int  # the most rows in one tile
    # int32 [1 + most tiles, 4]: (tiles, rows, a zero for each GEMM's claims), then (expert, first row, rows)
    tiles: Tensor
    positions: Tensor  # int32, for each slot: its row, or -1
    sources: Tensor  # int32, for each row: its token
    row_weights: Tensor  # float32: its router weight, times the down projection's static input scale
    top_k: TopK  # room for the choices made from `RouterLogits`
    block_counts: Tensor  # int16 [slots + experts]: room for each expert's count in each of the sort's blocks


def max_tiles(slots: int, experts: int, tile_m: int) -> int:
    visited = min(slots, experts)
    return visited + (slots - visited) // tile_m
