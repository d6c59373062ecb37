"""FP8 weights as a source for rounding: a scheme that takes their tensors as they are stored."""

from collections.abc import Mapping

import torch
from torch import Tensor

from ..kernels.quant_types import FP8, PER_ROW, PER_TENSOR, QuantType
from .formats import packing
from .formats.scaled import SCALES, Scaled
from .headers import Header
from .scheme import Delegated, Matrix, Role, Scheme, TensorSpec

_ANY_SCALE = (torch.float32, torch.bfloat16, torch.float16, torch.float8_e8m0fnu, torch.uint8)
_ALL_ROWS = 2**31


def is_plain_fp8(scheme: Scheme | Delegated | None) -> bool:
    """Whether its values and their scales are all there is."""
    return (
        isinstance(scheme, Delegated)
        and scheme.weight.element == FP8
        and scheme.unpack == Scaled(scheme.weight)
    )


def rounded_from(stored: Delegated, tensors: Mapping[str, Header], weight: QuantType) -> Scheme:
    """`tensors` are one module's, if they are known. They show what its scale is called."""
    usual = "weight_scale_inv" if stored.blocked and stored.method != "compressed-tensors" else "weight_scale"
    leaf, source = next((leaf for leaf in SCALES if leaf in tensors), usual), stored.weight
    if source.group == PER_TENSOR and leaf in tensors and max(tensors[leaf].shape, default=1) > 1:
        source = QuantType(FP8, PER_ROW)  # `fp8` does not declare a scale for each channel
    block_rows = source.group.rows or _ALL_ROWS
    scales = TensorSpec(leaf, Role.SCALES, _ANY_SCALE, _ForEachRow(block_rows), (block_rows, 1))
    tensors_read = TensorSpec("weight", Role.FLOATS, FP8.dtype), scales, *packing.BESIDE_FLOAT_CODES
    return Scheme(tensors_read, weight, source=source)


class _ForEachRow(int):
    """Decodes the scales of blocks of this many rows. As a number, it lets equal schemes compare equal."""

    def __call__(self, scales: Tensor, matrix: Matrix) -> Tensor:
        scales = (scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales).float()
        return scales[torch.arange(matrix.rows, device=scales.device) // int(self)]
