"""Quantized weights: their types, rounding to nearest, and the way into the kernels' layout."""

from .input_map import InputMap
from .types import (
    BLOCK_K,
    BLOCK_N,
    SYMMETRIC_ZERO,
    ByteWeight,
    Fp4Weight,
    Int4Weight,
    KernelWeight,
    LayerFormats,
    NibbleWeight,
    WeightFormat,
    check_scale_bytes,
    fp4_steps,
    pack_nibbles,
    unpack_nibbles,
)

__all__ = [
    "BLOCK_K",
    "BLOCK_N",
    "SYMMETRIC_ZERO",
    "ByteWeight",
    "Fp4Weight",
    "InputMap",
    "Int4Weight",
    "KernelWeight",
    "LayerFormats",
    "NibbleWeight",
    "WeightFormat",
    "check_scale_bytes",
    "fp4_steps",
    "pack_nibbles",
    "unpack_nibbles",
]
