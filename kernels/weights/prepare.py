"""Turns a canonical form into a `KernelWeight`, a few rows at a time."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Generic, TypeVar

import torch
from torch import Tensor

from . import fold, fold_fp4, pack
from .fold import Groups
from .types import BLOCK_K, BLOCK_N, Fp4Weight, Int4Weight, KernelWeight, NibbleWeight, WeightFormat

Chunk = tuple[slice, slice | Tensor]  # experts, and rows of each
W = TypeVar("W", Int4Weight, Fp4Weight)


class FoldedWeight(ABC, Generic[W]):
    """A canonical weight and its folded scales, from which each back end makes its own layout."""

    def __init__(self, weight: W, form: WeightFormat) -> None:
        self.weight: W = weight[None] if weight.codes.ndim == 2 else weight
        self.device, self.element = weight.codes.device, form.activation.element
        self.channel_scales = torch.empty(form.experts, form.n, dtype=torch.float32, device=self.device)
        self.chunks = list(_chunks(form.experts, form.n, form.k, self.device))

    def expanded(self, form: WeightFormat) -> KernelWeight:
        """With a byte for each weight; see `reference`."""
        rows: tuple[int, int] = form.experts, form.n
        groups = form.padded_k // form.group_size
        values = self.channel_scales.new_empty((*rows, form.k), dtype=self.element.dtype)
        scales = self.channel_scales.new_empty((*rows, groups) if form.exact else (form.experts, 0))
        for chunk in self.chunks:
            values[chunk] = self._values(chunk).flatten(-2)[..., : form.k]
            if form.exact:
                scales[chunk] = self._exact_scales(chunk)
        return KernelWeight(values, scales, self.channel_scales, form)

    def packed(self, form: WeightFormat, interleaved: bool) -> KernelWeight:
        """In blocks of four-bit codes; see `pack`."""
        order = pack.row_order(form, self.device)
        blocks: tuple[int, ...] = (form.experts, form.padded_k // BLOCK_K, form.padded_n // BLOCK_N)
        values = order.new_empty((*blocks, BLOCK_N * BLOCK_K // 2), dtype=torch.uint8)
        scales = order.new_empty((*blocks, form.scale_words, BLOCK_N), dtype=form.word_dtype)
        for experts, rows in _chunks(form.experts, form.padded_n, form.k, self.device):
            # Padding repeats the last row; its channel scale of zero silences it.
            codes, words = self._codes_and_words((experts, order[rows]))
            target = (experts, slice(None), slice(rows.start // BLOCK_N, rows.stop // BLOCK_N))
            values[target] = pack.pack_codes(codes.flatten(-2), form, interleaved)
            scales[target] = pack.pack_group_scales(words, form.scale_words)
        return KernelWeight(values, scales, (self.channel_scales[:, order] * (order >= 0)).contiguous(), form)

    @abstractmethod
    def errors(self) -> Tensor:
        """See `fold.row_errors`."""

    @abstractmethod
    def unfold(self) -> None:
        """Leave the steps as they are, for a format with exact scales."""

    @abstractmethod
    def _values(self, chunk: Chunk) -> Tensor: ...

    @abstractmethod
    def _exact_scales(self, chunk: Chunk) -> Tensor: ...

    @abstractmethod
    def _codes_and_words(self, chunk: Chunk) -> tuple[Tensor, Tensor]: ...


class _FoldedInt4(FoldedWeight[Int4Weight]):
    def __init__(self, weight: Int4Weight, form: WeightFormat) -> None:
        if not weight.scales.isfinite().all():
            raise ValueError("the weight's scales hold NaN or infinity")
        if weight.zeros is not None and weight.zeros.max() > 15:
            raise ValueError(f"zero points must be within 0..15, but one is {int(weight.zeros.max())}")
        self.group_size, self.exact = form.group_size, False
        groups = form.padded_k // form.group_size
        self.multipliers = weight.codes.new_empty((form.experts, form.n, groups), dtype=torch.int16)
        super().__init__(weight, form)
        self._errors = torch.empty_like(self.channel_scales)
        for chunk in self.chunks:
            self.channel_scales[chunk], self._errors[chunk] = self._fold(chunk)

    def errors(self) -> Tensor:
        return self._errors

    def unfold(self) -> None:
        self.exact = True
        self.multipliers.fill_(fold.UNIT)
        self.channel_scales.fill_(1)

    def _fold(self, chunk: Chunk) -> tuple[Tensor, Tensor]:
        groups = self._groups(chunk)
        self.multipliers[chunk], scales = fold.fold(groups)
        return scales, fold.row_errors(groups, self.multipliers[chunk], scales, self.element)

    def _values(self, chunk: Chunk) -> Tensor:
        return fold.folded_values(self._groups(chunk).steps(), self.multipliers[chunk], self.element)

    def _exact_scales(self, chunk: Chunk) -> Tensor:
        return fold.exact_scales(self._groups(chunk))

    def _codes_and_words(self, chunk: Chunk) -> tuple[Tensor, Tensor]:
        groups = self._groups(chunk)
        words = fold.exact_scales(groups).view(torch.int32) if self.exact else self.multipliers[chunk] * 16
        return groups.codes, words | groups.zeros

    def _groups(self, chunk: Chunk) -> Groups:
        part = self.weight[chunk]
        return Groups.cut(part.codes, part.scales, part.zeros, part.columns, part.group_size, self.group_size)


class _FoldedFp4(FoldedWeight[Fp4Weight]):
    """Folded codes would be a second copy, so a layout folds as it goes, and fills the channel scales."""

    def __init__(self, weight: Fp4Weight, form: WeightFormat) -> None:
        weight.check_scales()
        self.exact = False
        super().__init__(weight, form)

    def unfold(self) -> None:
        self.exact = True

    def errors(self) -> Tensor:
        errors = torch.empty_like(self.channel_scales)
        for chunk in self.chunks:
            part = self.weight[chunk]
            errors[chunk] = fold_fp4.row_errors(part, fold_fp4.fold(part, self.element), self.element)
        return errors

    def _values(self, chunk: Chunk) -> Tensor:
        return self._folded(chunk).values(self.element)

    def _exact_scales(self, chunk: Chunk) -> Tensor:
        return self._folded(chunk).scale_bytes.view(self.weight.type.scale_dtype).float()

    def _codes_and_words(self, chunk: Chunk) -> tuple[Tensor, Tensor]:
        folded = self._folded(chunk)
        return folded.codes, pack.pair_scale_bytes(folded.scale_bytes, self.weight.group_size)

    def _folded(self, chunk: Chunk) -> fold_fp4.Folded:
        part = self.weight[chunk]
        folded = fold_fp4.unfolded(part) if self.exact else fold_fp4.fold(part, self.element)
        self.channel_scales[chunk] = folded.channel_scales
        return folded


def folded_weight(weight: NibbleWeight, form: WeightFormat) -> FoldedWeight:
    return _FoldedFp4(weight, form) if isinstance(weight, Fp4Weight) else _FoldedInt4(weight, form)


def _chunks(experts: int, n: int, k: int, device: torch.device) -> Iterator[tuple[slice, slice]]:
    """(experts, whole blocks of rows): few enough for a CPU's cache, or a small part of a layer on a GPU."""
    budget = min(2**20 if device.type == "cpu" else 2**25, experts * n * k // 8)
    height = max(budget // k // BLOCK_N, 1) * BLOCK_N
    depth = max(height // n, 1)
    for expert in range(0, experts, depth):
        for row in range(0, n, height):
            yield slice(expert, expert + depth), slice(row, row + height)
