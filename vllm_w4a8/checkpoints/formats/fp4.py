"""MXFP4 and NVFP4. Every format packs their codes alike: along K, the even column in the low nibble."""

from dataclasses import replace

import torch
from torch import Tensor

from ...kernels.quant_types import MXFP4, NVFP4
from ...kernels.weights import check_scale_bytes
from ..scheme import Delegated, Matrix, Role, Scheme, TensorSpec
from . import packing

_BYTES, _EXPONENTS = (torch.uint8, torch.int8), (torch.uint8, torch.float8_e8m0fnu)


def mxfp4(stock: Delegated, codes: str = "weight", scales: str = "weight_scale") -> Scheme:
    exponents = TensorSpec(scales, Role.SCALES, _EXPONENTS, _exponents)
    return Scheme((_codes(codes), exponents, *packing.BESIDE_FLOAT_CODES), MXFP4, stock=stock)


def nvfp4(stock: Delegated, codes: str = "weight") -> Scheme:
    """compressed-tensors' `weight_packed` is divided by its global scale, ModelOpt's `weight` multiplied."""
    scales = TensorSpec("weight_scale", Role.SCALES, NVFP4.scale_dtype, _e4m3)
    if codes == "weight_packed":
        overall = TensorSpec("weight_global_scale", Role.GLOBAL_SCALE, decode=_divisor)
    else:
        overall = TensorSpec("weight_scale_2", Role.GLOBAL_SCALE, decode=_multiplier)
    return Scheme((_codes(codes), scales, overall, *packing.BESIDE_FLOAT_CODES), NVFP4, stock=stock)


def transposed(scheme: Scheme) -> Scheme:
    """With K before N, as ModelOpt leaves experts that were stored so."""
    turned = (Role.CODES, Role.SCALES)
    return replace(scheme, tensors=tuple(replace(s, transposed=s.role in turned) for s in scheme.tensors))


def _codes(name: str) -> TensorSpec:
    return TensorSpec(name, Role.CODES, _BYTES, _bits, (1, 2))


def _bits(tensor: Tensor, matrix: Matrix) -> Tensor:
    """A copy into another type would convert the numbers."""
    return tensor.view(torch.uint8)


def _exponents(scales: Tensor, matrix: Matrix) -> Tensor:
    check_scale_bytes(scales := _bits(scales, matrix), MXFP4)
    return scales


def _e4m3(scales: Tensor, matrix: Matrix) -> Tensor:
    check_scale_bytes(scales := _bits(scales, matrix), NVFP4)
    return scales


def _multiplier(scale: Tensor, matrix: Matrix) -> Tensor:
    if not 0 <= scale.item() < torch.inf:
        raise ValueError(f"it must be finite and not negative, but is {scale.item()}")
    return scale.float().expand(matrix.rows)


def _divisor(scale: Tensor, matrix: Matrix) -> Tensor:
    """A matrix of zeros may have infinity."""
    if not scale.item() >= torch.finfo(torch.float32).tiny:
        raise ValueError(f"it must be positive, not {scale.item()}")
    return scale.float().reciprocal().expand(matrix.rows)
