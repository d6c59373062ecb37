"""Values and their scales, as compressed-tensors, ModelOpt and `fp8` store the schemes that go to vLLM."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from compressed_tensors.compressors.mx_utils import decompress_mx_scale
from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32
from torch import Tensor

from ...kernels.quant_types import FP8, PER_ROW, PER_TENSOR, QuantType
from ...kernels.utils import ceil_div
from ..scheme import Matrix, Unpacked, check_tensor
from . import packing

SCALES = ("weight_scale", "weight_scale_inv", "qscale_weight", "scale")  # multipliers, whatever their names
_OPTIONAL = ("weight_shape", "weight_zero_point", "weight_g_idx", "output_zero_point", *packing.OF_INPUTS)


@dataclass(frozen=True)
class Scaled:
    weight: QuantType
    symmetric: bool = True
    act_order: bool = False

    @classmethod
    def of(cls, weight: QuantType, symmetric: bool = True, act_order: bool = False) -> "Scaled | None":
        """None for elements that are not read."""
        element = weight.element
        known = element == FP8 if element.floating else element.bits <= 8
        return cls(weight, symmetric, act_order) if known else None

    def __call__(self, tensors: Mapping[str, Tensor], shape: tuple[int, int]) -> Unpacked:
        codes = "weight_packed" if "weight_packed" in tensors else "weight"
        scale = next((leaf for leaf in SCALES if leaf in tensors), SCALES[0])
        required = [codes, scale, *([] if self.symmetric else ["weight_zero_point"])]
        packing.check_leaves(tensors, required, _OPTIONAL)
        rows, columns = shape
        if "weight_shape" in tensors:  # packing rounds the columns up
            columns = int(tensors["weight_shape"].flatten()[-1])
        values = self._values(codes, tensors, rows, columns)

        scales, group = tensors[scale], self.weight.group
        if group == PER_TENSOR and scales.numel() > 1:  # `fp8` does not declare a scale for each channel
            group = PER_ROW
        matrix, block_rows = Matrix(rows, columns, group.k or columns), group.rows or rows
        grid = ceil_div(rows, block_rows), matrix.groups
        scales = (decompress_mx_scale(scales) if scales.dtype == torch.uint8 else scales).float()
        scales = scales.reshape(-1, 1) if scales.ndim < 2 else scales
        check_tensor(scale, {scale: scales}, None, grid)
        groups = packing.groups_of(tensors, packing.group_index("weight_g_idx", self.act_order), matrix)
        return Unpacked(values, scales, self._zeros(tensors, grid), groups, block_rows)

    def _values(self, leaf: str, tensors: Mapping[str, Tensor], rows: int, columns: int) -> Tensor:
        element = self.weight.element
        if leaf == "weight_packed" and not element.floating:
            check_tensor(leaf, tensors, torch.int32, (rows, ceil_div(columns * element.bits, 32)))
            if tensors[leaf].is_meta:  # a header, which the library cannot unpack
                return tensors[leaf].new_empty((rows, columns), dtype=torch.int8)
            return unpack_from_int32(tensors[leaf], element.bits, torch.Size((rows, columns)))
        check_tensor(leaf, tensors, FP8.dtype if element.floating else torch.int8, (rows, columns))
        return tensors[leaf]

    def _zeros(self, tensors: Mapping[str, Tensor], grid: tuple[int, int]) -> Tensor | None:
        if (zeros := tensors.get(leaf := "weight_zero_point")) is None:
            return None
        if zeros.dtype == torch.int32 and zeros.ndim == 2:
            bits = self.weight.element.bits
            check_tensor(leaf, tensors, torch.int32, (ceil_div(grid[0] * bits, 32), grid[1]))
            zeros = unpack_from_int32(zeros, bits, torch.Size(grid), packed_dim=0)
        zeros = (zeros.reshape(-1, 1) if zeros.ndim < 2 else zeros).float()
        check_tensor(leaf, {leaf: zeros}, None, grid)
        return packing.symmetric_zeros(zeros, 0) if self.symmetric else zeros
