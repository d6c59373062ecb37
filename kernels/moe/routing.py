"""Which experts each token visits, and the order in which the GEMMs take those visits."""

from dataclasses import dataclass, replace

from torch import Tensor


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


@dataclass(frozen=True)
class RouterLogits:
    """A routing still to be made: a softmax, then its `top_k` largest, with ties going to the lowest id."""

    logits: Tensor  # [tokens, experts]
    top_k: int
    renormalize: bool  # the chosen weights are scaled to sum to one
    padding: Tensor | None = None  # bool [tokens]: rows that get no expert

    @property
    def shape(self) -> tuple[int, int]:
        return self.logits.shape[0], self.top_k

    def contiguous(self) -> "RouterLogits":
        if not 0 < self.top_k <= self.logits.shape[1]:
            raise ValueError(f"cannot choose {self.top_k} of {self.logits.shape[1]} experts")
        if self.padding is not None and (self.padding.shape != self.shape[:1] or self.padding.itemsize != 1):
            raise ValueError(f"{self.padding.dtype} {tuple(self.padding.shape)} is not a flag for each token")
        return self if self.logits.stride(1) == 1 else replace(self, logits=self.logits.contiguous())


Routing = TopK | RouterLogits


@dataclass(kw_only=True, slots=True)
class SortedTokens:
    """The (token, choice) slots as rows, sorted by expert with no gaps, and cut into tiles.

    An expert's rows are shared evenly among its tiles, in units of 16. The order within an expert may differ
    from run to run, and no result depends on it.
    """

    experts: int
    tile_m: int  # the most rows in one tile
    tiles: Tensor  # int32 [1 + most tiles, 4]: (tiles, rows), then (expert, first row, rows) for each tile
    positions: Tensor  # int32, for each slot: its row, or -1
    sources: Tensor  # int32, for each row: its token
    row_weights: Tensor  # float32: its router weight, times the down projection's static input scale
    top_k: TopK  # room for the choices made from `RouterLogits`


def max_tiles(slots: int, experts: int, tile_m: int) -> int:
    visited = min(slots, experts)
    return visited + (slots - visited) // tile_m
