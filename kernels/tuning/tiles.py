"""The geometry of a GEMM's thread block. M counts tokens, and N output channels."""

import math
from dataclasses import dataclass, replace
from typing import ClassVar

from ..utils import round_up
from ..weights import BLOCK_K, BLOCK_N, WeightFormat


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
        return self.m % 16 == 0 and self.threads <= 1024 and self.split_k <= 8 and self.stages(4) >= 2

    def mma_m(self, rows: float) -> int:
        return round_up(math.ceil(rows), 16)

    def without_split_k(self) -> "HopperTile":
        return replace(self, split_k=1)

    def stages(self, scale_words: int) -> int:
        """As many as fit. A multiprocessor has 228 KiB, and keeps 1 KiB for each block."""
        return (228 * 1024 // self.ctas_per_sm - 1024 - self._epilogue_bytes()) // self._stage_bytes(
            scale_words
        )

    def shared_bytes(self, scale_words: int) -> int:
        return self.stages(scale_words) * self._stage_bytes(scale_words) + self._epilogue_bytes()

    def _stage_bytes(self, scale_words: int) -> int:
        row = BLOCK_K // 2 + 2 * scale_words
        return self.m * (BLOCK_K + 4) + self.n * (row + 4) + 16

    def _epilogue_bytes(self) -> int:
        partial_sums = (self.split_k - 1) * self.m * self.n * 4
        return 4 * self.warp_groups * (512 * self.frags_n + 128 + 4 * self.m) + partial_sums + 32


Tile = TritonTile | HopperTile
