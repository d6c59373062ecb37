"""The geometry of a GEMM's thread block. M counts tokens, and N output channels."""

import math
from dataclasses import dataclass, replace
from typing import ClassVar

from ..runtime.device import shared_bytes
from ..utils import round_up
from ..weights import BLOCK_K, BLOCK_N, WeightFormat


def _share(limit: int, blocks: int) -> int:
    """The shared memory for each of a multiprocessor's thread blocks. It keeps 1 KiB for each."""
    return (limit + 1024) // blocks - 1024


@dataclass(frozen=True)
class TritonTile:
    m: int
    n: int
    warps: int
    stages: int

    split_k: ClassVar[int] = 1
    ctas_per_sm: ClassVar[int] = 2  # for the cost model; the compiler decides

    def fits(self, form: WeightFormat) -> bool:
        traps = form.exact and form.group_size <= 32 and self.m >= 128  # by Triton 3.8, for sm_100
        return not traps

    def can_build(self) -> bool:
        powers = all(size & (size - 1) == 0 for size in (self.m, self.n, self.warps))
        return powers and min(self.m, self.n) >= 16 and self.warps <= 32

    def mma_m(self, rows: float) -> int:
        """The rows that the tensor cores multiply for a tile of `rows`."""
        return self.m

    def without_split_k(self) -> "TritonTile":
        return self


@dataclass(frozen=True)
class HopperTile:
    m: int  # at most; fewer rows run narrower instructions
    warp_groups: int
    frags_n: int  # MMA fragments of 16 weight rows, for each warp
    gather_warps: int
    ctas_per_sm: int  # thread blocks that share a multiprocessor
    split_k: int = 1  # thread blocks, in one cluster, among which K is shared out

    @property
    def blocks(self) -> int:
        return self.warp_groups * self.frags_n

    @property
    def n(self) -> int:
        return self.blocks * BLOCK_N

    @property
    def threads(self) -> int:
        return 32 * (4 * self.warp_groups + 1 + self.gather_warps)

    def fits(self, form: WeightFormat) -> bool:
        return self.split_k <= form.padded_k // BLOCK_K

    def can_build(self) -> bool:
        """A pipeline needs two stages."""
        stages = self.stages(4, shared_bytes(90))
        return self.m % 16 == 0 and self.threads <= 1024 and self.split_k <= 8 and stages >= 2

    def mma_m(self, rows: float) -> int:
        return round_up(math.ceil(rows), 16)

    def without_split_k(self) -> "HopperTile":
        return replace(self, split_k=1)

    def stages(self, scale_words: int, limit: int) -> int:
        """As many as fit, on a card that allows one thread block `limit` bytes."""
        return (_share(limit, self.ctas_per_sm) - self._epilogue_bytes()) // self._stage_bytes(scale_words)

    def shared_bytes(self, scale_words: int, limit: int) -> int:
        return self.stages(scale_words, limit) * self._stage_bytes(scale_words) + self._epilogue_bytes()

    def _stage_bytes(self, scale_words: int) -> int:
        row = BLOCK_K // 2 + 2 * scale_words
        return self.m * (BLOCK_K + 4) + self.n * (row + 4) + 16

    def _epilogue_bytes(self) -> int:
        partial_sums = (self.split_k - 1) * self.m * self.n * 4
        return 4 * self.warp_groups * (512 * self.frags_n + 128 + 4 * self.m) + partial_sums + 304


@dataclass(frozen=True)
class AmpereTile:
    m: int  # at most; fewer rows run fewer instructions
    warps: int  # side by side along N
    frags_n: int  # MMA fragments of 16 weight rows, for each warp
    ctas_per_sm: int  # at most; see `resident`
    split_k: int = 1  # sets of `warps`, in one thread block, among which K is shared out

    @property
    def n(self) -> int:
        return 16 * self.warps * self.frags_n

    @property
    def blocks(self) -> int:
        return self.n // BLOCK_N

    @property
    def threads(self) -> int:
        return 32 * self.warps * self.split_k

    def fits(self, form: WeightFormat) -> bool:
        return self.split_k <= form.padded_k // BLOCK_K

    def can_build(self) -> bool:
        """For every card: a pipeline needs two stages."""
        shaped = self.m % 16 == 0 and self.warps in (4, 8) and self.frags_n in (1, 2)
        threads = self.threads <= 1024 and self.threads * self.ctas_per_sm <= 1536
        return shaped and threads and self.stages(4, shared_bytes(86)) >= 2

    def mma_m(self, rows: float) -> int:
        return round_up(math.ceil(rows), 16)

    def without_split_k(self) -> "AmpereTile":
        return replace(self, split_k=1)

    def resident(self, scale_words: int, limit: int) -> int:
        """The thread blocks that share a multiprocessor, on a card that allows one `limit` bytes."""
        least = 2 * self._stage_bytes(scale_words) + self._epilogue_bytes()
        return next((count for count in range(self.ctas_per_sm, 1, -1) if _share(limit, count) >= least), 1)

    def stages(self, scale_words: int, limit: int) -> int:
        room = _share(limit, self.resident(scale_words, limit)) - self._epilogue_bytes()
        return min(room // self._stage_bytes(scale_words), 8)

    def shared_bytes(self, scale_words: int, limit: int) -> int:
        return self.stages(scale_words, limit) * self._stage_bytes(scale_words) + self._epilogue_bytes()

    def _stage_bytes(self, scale_words: int) -> int:
        step = self.m * BLOCK_K + self.n * (BLOCK_K // 2 + 2 * scale_words)
        return self.split_k * step + 4 * (self.m + self.n) + 16

    def _epilogue_bytes(self) -> int:
        return self.warps * (512 * self.frags_n + 128) + (self.split_k - 1) * self.m * self.n * 4 + 640


CudaTile = HopperTile | AmpereTile
Tile = TritonTile | CudaTile
