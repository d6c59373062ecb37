"""The one matrix product that dense layers and both expert projections are cases of."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .weights import KernelWeight, ceil_div


@dataclass(frozen=True)
class Product:
    """out[r] = x[sources[r]] @ weight[expert of r].T * row_scales[sources[r]] + bias.

    A gated weight adds SwiGLU. The result is rounded to `model_dtype`, then quantized with any `out_scales`.
    """

    x: Tensor
    row_scales: Tensor  # one for each row of x, or one for all
    weight: KernelWeight
    out: Tensor
    model_dtype: torch.dtype
    tile_rows: int
    tiles: Tensor | None = None  # of a `Schedule`; None cuts the rows of a dense layer every `tile_rows`
    sources: Tensor | None = None  # None: row r reads x[r]
    bias: Tensor | None = None
    out_scales: Tensor | None = None  # one for each expert, or one for all
    first_channel: int = 0  # a multiple of 64. On Hopper, `out` may hold only the channels from here

    @property
    def band(self) -> int:
        """Tiles that take each column together: that shares large weights in L2, but scatters writes."""
        form = self.weight.format
        return 8 if form.rows * form.columns > 2**24 else 1

    @property
    def most_tiles(self) -> int:
        return ceil_div(len(self.out), self.tile_rows) if self.tiles is None else len(self.tiles) - 1
