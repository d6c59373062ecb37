"""What the ops ask of a back end."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from typing import Generic, Protocol, TypeVar

import torch
from torch import Tensor

from ..gemm.problem import Gemm
from ..moe import MoECall, Routing, SharedFormat
from ..moe.routing import SortedTokens
from ..runtime.device import Card
from ..tuning.tiles import Tile
from ..weights import KernelWeight, LayerFormats, WeightFormat
from ..weights.prepare import FoldedWeight

T = TypeVar("T", bound=Tile)


class Backend(ABC):
    name: str  # in formats, the start-up summary and tuning keys
    launches_kernels: bool  # then it is a `GpuBackend`

    def takes(self, form: WeightFormat) -> bool:
        return True

    @abstractmethod
    def lay_out(self, folded: FoldedWeight, form: WeightFormat) -> KernelWeight: ...

    @abstractmethod
    def fuses_top_k(self, gate_up: WeightFormat, router_experts: int, top_k: int) -> bool:
        """Whether it takes `RouterLogits` of this size."""


class DecodeKernels(Protocol):
    """A MoE layer of a few tokens, with no sort and no tiles."""

    def takes(
        self,
        tokens: int,
        top_k: int,
        layer: LayerFormats,
        device: torch.device,
        shared: SharedFormat | None = None,
    ) -> bool: ...

    def is_faster(
        self, tokens: int, top_k: int, routed: int, layer: LayerFormats, device: torch.device
    ) -> bool:
        """Than tiles, for a router that has `routed` experts over all ranks."""

    def variant(self, call: MoECall) -> Hashable:
        """What of a call they are compiled for."""

    def load(self, call: MoECall) -> None:
        """Compile and load what such a call needs in any batch."""

    def run(self, call: MoECall, hidden: Tensor) -> None:
        """`hidden` is room for the intermediate, with a row for each (token, choice) slot."""


class GpuBackend(Backend, Generic[T]):
    launches_kernels = True
    interleaved: bool  # its blocks of codes; see `weights.pack`
    tile_type: type[T]
    tiles: Sequence[T]  # those that ship
    decode: DecodeKernels | None = None

    def lay_out(self, folded: FoldedWeight, form: WeightFormat) -> KernelWeight:
        return folded.packed(form, self.interleaved)

    def fits(self, tile: Tile, form: WeightFormat) -> bool:
        return isinstance(tile, self.tile_type) and tile.fits(form)

    def down_pass_n(self, slots: int, down: WeightFormat) -> int:
        """The output channels that the down GEMM and the sum take at a time."""
        return down.n

    @abstractmethod
    def runs_on(self, capability: int) -> bool: ...

    @abstractmethod
    def microseconds(self, tile: T, tiles: float, rows: float, form: WeightFormat, card: Card) -> float:
        """An estimate for `tiles` tiles of `rows` each, good enough to rank tiles."""

    @abstractmethod
    def wanted_tile_m(self, mean_rows: float) -> float:
        """The tile height for experts that get `mean_rows` each. One that needs two tiles is read twice."""

    @abstractmethod
    def gemm(self, gemm: Gemm, tile: T) -> None: ...

    @abstractmethod
    def load_gemm(self, gemm: Gemm, tiles: Sequence[T]) -> None:
        """Compile and load these tiles' kernels for such a GEMM."""

    @abstractmethod
    def sort(
        self,
        routing: Routing,
        sorted_tokens: SortedTokens,
        expert_map: Tensor | None,
        down_input_scale: Tensor | None,
    ) -> None:
        """Fill `sorted_tokens`."""
