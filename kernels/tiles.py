"""The tile configurations that ship."""

from dataclasses import dataclass

from .weights import BLOCK_COLUMNS, BLOCK_ROWS, WeightFormat


@dataclass(frozen=True)
class TritonTile:
    tokens: int
    channels: int
    warps: int
    stages: int

    def fits(self, form: WeightFormat) -> bool:
        traps = form.exact and form.group_size == 32 and self.tokens >= 128  # by Triton 3.8, for sm_100
        return form.backend == "triton" and not traps


@dataclass(frozen=True)
class HopperTile:
    tokens: int  # at most; narrower tiles run narrower instructions
    warp_groups: int
    slabs: int  # of 16 weight rows, for each warp
    gather_warps: int
    resident: int  # thread blocks that share a multiprocessor
    split: int = 1  # thread blocks, in one cluster, among which K is shared out

    @property
    def blocks(self) -> int:
        return self.warp_groups * self.slabs

    @property
    def channels(self) -> int:
        return self.blocks * BLOCK_ROWS

    @property
    def threads(self) -> int:
        return 32 * (4 * self.warp_groups + 1 + self.gather_warps)

    def fits(self, form: WeightFormat) -> bool:
        return form.backend == "hopper" and self.split <= form.padded_columns // BLOCK_COLUMNS

    def stages(self, group_size: int) -> int:
        """As many as fit. A multiprocessor has 228 KiB, and keeps 1 KiB for each block."""
        return (228 * 1024 // self.resident - 1024 - self._epilogue_bytes()) // self._stage_bytes(group_size)

    def shared_bytes(self, group_size: int) -> int:
        return self.stages(group_size) * self._stage_bytes(group_size) + self._epilogue_bytes()

    def _stage_bytes(self, group_size: int) -> int:
        row = BLOCK_COLUMNS // 2 + 2 * BLOCK_COLUMNS // group_size
        return self.tokens * (BLOCK_COLUMNS + 4) + self.channels * (row + 4) + 16

    def _epilogue_bytes(self) -> int:
        partial_sums = (self.split - 1) * self.tokens * self.channels * 4
        return 4 * self.warp_groups * (512 * self.slabs + 128 + 4 * self.tokens) + partial_sums + 32


Tile = TritonTile | HopperTile

TRITON_TILES = (
    TritonTile(16, 64, 4, 5),
    TritonTile(32, 64, 4, 4),
    TritonTile(64, 128, 4, 3),
    TritonTile(128, 128, 8, 3),
)
HOPPER_TILES = (
    HopperTile(16, 1, 1, 1, 4),
    HopperTile(16, 1, 1, 1, 4, split=2),
    HopperTile(16, 1, 1, 1, 1),
    HopperTile(16, 1, 1, 1, 1, split=2),
    HopperTile(16, 1, 2, 1, 2),
    HopperTile(16, 1, 2, 1, 3),
    HopperTile(16, 1, 2, 1, 2, split=4),
    HopperTile(16, 2, 2, 3, 1),
    HopperTile(32, 1, 2, 1, 2),
    HopperTile(64, 1, 1, 3, 2),
    HopperTile(64, 1, 1, 3, 2, split=2),
    HopperTile(64, 1, 1, 3, 1),
    HopperTile(64, 1, 1, 3, 1, split=2),
    HopperTile(64, 2, 2, 3, 1),
    HopperTile(128, 1, 1, 3, 2),
    HopperTile(128, 1, 1, 3, 1),
    HopperTile(128, 2, 1, 3, 1),
    HopperTile(128, 2, 2, 3, 1),
    HopperTile(160, 2, 2, 3, 1),
)
