"""Triton functions that kernels share. ARCH is the compute capability, or 0 in the interpreter."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def pdl_launch_dependents(ARCH: tl.constexpr) -> None:
    if ARCH >= 90:
        gdc_launch_dependents()


@triton.jit
def pdl_wait_and_launch_dependents(ARCH: tl.constexpr) -> None:
    """Wait for the kernel before to finish, and only then let the next one start.

    Since every kernel keeps that order, before this call one may read what any but the last kernel wrote.
    """
    if ARCH >= 90:
        gdc_wait()
    pdl_launch_dependents(ARCH)


@triton.jit
def fp8_bytes(x: tl.tensor, ARCH: tl.constexpr) -> tl.tensor:
    """Float32 within -448..448, rounded to E4M3, as int8 bits."""
    if ARCH:
        return x.to(tl.float8e4nv).to(tl.int8, bitcast=True)
    else:  # the interpreter rounds wrongly; times 2^-120, E4M3's bits are the top of float32's
        bits = (tl.abs(x) * 7.52316384526264e-37).to(tl.int32, bitcast=True)
        rounded = tl.minimum((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20, 127)
        return (rounded | ((x.to(tl.int32, bitcast=True) >> 24) & 128)).to(tl.int8)


@triton.jit
def quantized_bytes(x: tl.tensor, scale: tl.tensor, FP8: tl.constexpr, ARCH: tl.constexpr) -> tl.tensor:
    """x / scale as `reference.quantize` rounds it."""
    largest: tl.constexpr = 448.0 if FP8 else 127.0
    scaled = tl.clamp(x * tl.div_rn(1.0, scale), -largest, largest, tl.PropagateNan.ALL)
    if FP8:
        return fp8_bytes(scaled, ARCH)
    else:  # adding 1.5 * 2^23 leaves the nearest integer in the low bits
        return (scaled + 12582912.0).to(tl.int32, bitcast=True).to(tl.int8)
