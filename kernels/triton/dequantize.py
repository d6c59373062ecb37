"""INT4 codes to 8-bit tensor-core operands, with the group's scale folded in. See `weights.fold`."""

import triton
import triton.language as tl

from .common import fp8_bytes

# Two codes at a time, in 16-bit lanes: the top byte of 16 * ((code - zero) * multiplier + 8) + 8, where the
# last 8 absorbs any carry or borrow between the lanes. $2 is the factor, and $6 the terms that hold no code.
_FOLD = """{{ .reg .b32 a, b; and.b32 a, $1, {0}; shr.u32 b, $1, 8; and.b32 b, b, {0};
    mad.lo.u32 a, a, $2, $6; mad.lo.u32 b, b, $2, $6; prmt.b32 $0, a, b, 0x7351; }}"""
_FOLD_LOW, _FOLD_HIGH = tl.constexpr(_FOLD.format("0x000f000f")), tl.constexpr(_FOLD.format("0x00f000f0"))

# Each code picks a byte from the group's sixteen values in $2, $6, $10 and $14: three bits choose within each
# half of that table, and the fourth between the halves.
_LOOK_UP = """{{ .reg .b32 i, h, a, b; and.b32 i, $1, 0x77777777; shr.u32 h, $1, 1;
    lop3.b32 h, h, 0x44444444, 0x32103210, 0xea; shr.u32 i, i, {0}; shr.u32 h, h, {0};
    prmt.b32 a, $2, $6, i; prmt.b32 b, $10, $14, i; prmt.b32 $0, a, b, h; }}"""
_LOOK_UP_LOW, _LOOK_UP_HIGH = tl.constexpr(_LOOK_UP.format(0)), tl.constexpr(_LOOK_UP.format(16))
_FOUR_ENTRIES = tl.constexpr("""{ .reg .b16 a, b; cvt.rn.satfinite.e4m3x2.f32 a, $2, $1;
    cvt.rn.satfinite.e4m3x2.f32 b, $4, $3; mov.b32 $0, {a, b}; }""")


@triton.jit
def _table_word(base: tl.tensor, step: tl.tensor, CODE: tl.constexpr) -> tl.tensor:
    first = base + CODE * step
    entries = [first, first + step, first + 2 * step, first + 3 * step]  # all exact
    return tl.inline_asm_elementwise(_FOUR_ENTRIES, "=r,f,f,f,f", entries, tl.int32, True, 1)[:, None]


@triton.jit
def _plain(packed: tl.tensor, words: tl.tensor, HIGH: tl.constexpr, FP8: tl.constexpr) -> tl.tensor:
    """`dequantize` without PTX."""
    codes = packed.to(tl.int32) & 255
    if FP8:
        column = tl.arange(0, packed.shape[1])[None, :]
        byte = tl.broadcast_to(column // 4 * 4 + 2 * HIGH + column % 4 // 2, packed.shape)
        codes = tl.gather(codes, byte, 1) >> (column % 2 * 4)
    else:
        codes >>= 4 * HIGH
    product = ((codes & 15) - (words & 15)[:, None]) * (words >> 4)[:, None]
    return fp8_bytes(product.to(tl.float32) / 16, 0) if FP8 else ((product + 8) >> 4).to(tl.int8)


@triton.jit
def dequantize(
    packed: tl.tensor, words: tl.tensor, HIGH: tl.constexpr, FP8: tl.constexpr, ARCH: tl.constexpr
) -> tl.tensor:
    """The weights, as int8 bits, that `packed` [rows, bytes] holds for a block's first or last 64 columns.

    `words` is each row's `multiplier * 16 + zero`.
    """
    if ARCH == 0:
        return _plain(packed, words, HIGH, FP8)
    elif FP8:
        step = (words >> 4).to(tl.float32) * 0.0625
        base = -(words & 15).to(tl.float32) * step
        table = [packed, _table_word(base, step, 0), _table_word(base, step, 4)]
        table += [_table_word(base, step, 8), _table_word(base, step, 12)]
        text: tl.constexpr = _LOOK_UP_HIGH if HIGH else _LOOK_UP_LOW
        return tl.inline_asm_elementwise(text, "=r" + ",r" * 17, table, tl.int8, True, 4)
    else:
        offsets = ((136 - (words & 15) * (words & ~15)) & 0xFFFF) * 0x10001
        operands = [packed, (words >> 4 if HIGH else words & ~15)[:, None], offsets[:, None]]
        return tl.inline_asm_elementwise(
            _FOLD_HIGH if HIGH else _FOLD_LOW, "=r" + ",r" * 9, operands, tl.int8, True, 4
        )
