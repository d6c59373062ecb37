"""The one GEMM that dense layers and both expert projections are cases of."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..moe import Activation
from ..utils import ceil_div
from ..weights import KernelWeight


@dataclass(kw_only=True, slots=True)
class Gemm:
    """out[r] = activation(x[sources[r]] @ weight[e].T * row_scales[sources[r]] + bias[e]), for r's expert e.

    The result is rounded to `model_dtype`, then quantized with any `out_scales`.
    """

    x: Tensor
    row_scales: Tensor  # one for each row of x, or one for all
    weight: KernelWeight
    out: Tensor
    model_dtype: torch.dtype
    tile_m: int
    tiles: Tensor | None = None  # of `SortedTokens`; None cuts the rows of a dense layer every `tile_m`
    claims: Tensor | None = None  # this GEMM's own int32 counter, zero before and after, to share tiles out
    next_weight: KernelWeight | None = None  # of the GEMM that follows on the same tiles, to prefetch
    sources: Tensor | None = None  # None: row r reads x[r]
    bias: Tensor | None = None  # [N] or [E, N], from `first_n`; gates first
    activation: Activation | None = None  # gated if the weight is
    out_scales: Tensor | None = None  # one for each expert, or one for all
    spare_sms: int = 0  # multiprocessors that persistent thread blocks leave free
    first_n: int = 0  # a multiple of 64. `out` holds the channels from here; see `GpuBackend.down_pass_n`

    @property
    def group_m(self) -> int:
        """How many tiles of M run side by side on the same slice of N before the next slice starts.

        They read that slice of a large weight from memory once and then from L2, but their writes scatter.
        """
        form = self.weight.format
        return 8 if form.n * form.k > 2**24 else 1

    @property
    def max_tiles(self) -> int:
        return ceil_div(self.out.shape[0], self.tile_m) if self.tiles is None else self.tiles.shape[0] - 1
