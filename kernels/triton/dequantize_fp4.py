"""FP4 codes to 8-bit tensor-core operands. `cuda/common/dequantize_fp4.cuh` explains the arithmetic."""

import triton
import triton.language as tl

# Three bits of each code pick a magnitude from $2 and $6. `s` has each sign in its byte's top bit.
_PICK = """{{ .reg .b32 i, s, m; and.b32 i, $1, 0x77777777; shr.u32 i, i, {0}; shl.b32 s, $1, {1};
    prmt.b32 m, $2, $6, i; {2} }}"""
_SIGNED = "lop3.b32 $0, s, 0x80808080, m, 0xea;"  # s & 0x80808080 | m
_NEGATED = "prmt.b32 s, s, 0, 0xba98; xor.b32 m, m, s; mad.lo.u32 $0, s, 0xfefefeff, m;"
_FP8_LOW, _FP8_HIGH = tl.constexpr(_PICK.format(0, 4, _SIGNED)), tl.constexpr(_PICK.format(16, 0, _SIGNED))
_INT_LOW, _INT_HIGH = tl.constexpr(_PICK.format(0, 4, _NEGATED)), tl.constexpr(_PICK.format(16, 0, _NEGATED))


@triton.jit
def _top_bytes(even: tl.tensor, odd: tl.tensor) -> tl.tensor:
    return (even + 0x00800080) >> 8 & 0x00FF00FF | (odd + 0x00800080) & 0x7F007F00


@triton.jit
def magnitudes(scale: tl.tensor, GROUP: tl.constexpr, FP8: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A group's eight, in two words, from its byte."""
    if FP8:
        low, high = scale * 0x01010100 + 0x0C080000, scale * 0x01010101 + 0x1C181410
        if GROUP == 16:
            more = 0x3E >> (scale & 7) & 1
            low, high = low + more * 0x01000000, high + more * 0x01000100
    elif GROUP == 32:
        low, high = scale * 0x03020100, scale * 0x0C080604
    else:
        low = _top_bytes(scale * 0x00200000, scale * 0x00300010)
        high = _top_bytes(scale * 0x00800040, scale * 0x00C00060)
    return low, high


@triton.jit
def stored_scale(scale: tl.tensor, GROUP: tl.constexpr) -> tl.tensor:
    """The float32 value of an E8M0 byte, or for groups of 16, an E4M3 one."""
    if GROUP == 32:
        return tl.maximum(scale << 23, 0x00400000).to(tl.float32, bitcast=True)
    else:
        normal = ((scale << 20) + (120 << 23)).to(tl.float32, bitcast=True)
        return tl.where(scale < 8, scale.to(tl.float32) * 0.001953125, normal)


@triton.jit
def _plain(
    packed: tl.tensor, low: tl.tensor, high: tl.tensor, HIGH: tl.constexpr, FP8: tl.constexpr
) -> tl.tensor:
    """`dequantize_fp4` without PTX."""
    codes, column = packed.to(tl.int32) & 255, tl.arange(0, packed.shape[1])[None, :]
    byte = tl.broadcast_to(column // 4 * 4 + 2 * HIGH + column % 4 // 2, packed.shape)
    choice, negative = tl.gather(codes, byte, 1) >> (column % 2 * 4) & 7, codes >> (3 + 4 * HIGH) & 1
    size = tl.where(choice < 4, low, high) >> (choice % 4 * 8) & 255
    return (size | negative << 7 if FP8 else size * (1 - 2 * negative)).to(tl.int8)


@triton.jit
def dequantize_fp4(
    packed: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    HIGH: tl.constexpr,
    FP8: tl.constexpr,
    ARCH: tl.constexpr,
) -> tl.tensor:
    """As `dequantize`, with the `magnitudes` for each row, or for each weight."""
    if ARCH == 0:
        return _plain(packed, low, high, HIGH, FP8)
    else:
        text: tl.constexpr = (_FP8_HIGH if HIGH else _FP8_LOW) if FP8 else (_INT_HIGH if HIGH else _INT_LOW)
        return tl.inline_asm_elementwise(text, "=r" + ",r" * 9, [packed, low, high], tl.int8, True, 4)
