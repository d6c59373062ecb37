// Four-bit codes to 8-bit tensor-core operands, with the group's scale folded in. See folding.py and layout.py.
// A `Folder` is made from the scale words of two rows, `multiplier * 16 + zero`, and serves one of them. From a
// word of eight codes, `half<0>` gives four weights of the block's first 64 columns, and `half<1>` four of its last.

#if FP8

INLINE u32 half_fma(u32 a, u32 b, u32 c) {
  asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

INLINE u32 repeat_half(u32 pair, bool second) {
  if (second) asm("{ .reg .f16 a, b; mov.b32 {a, b}, %0; mov.b32 %0, {b, b}; }" : "+r"(pair));
  else asm("{ .reg .f16 a, b; mov.b32 {a, b}, %0; mov.b32 %0, {a, a}; }" : "+r"(pair));
  return pair;
}

// The high 16 bits, which must be a finite float16, in both halves. This spares the busy integer unit a shift.
INLINE u32 high_half(u32 pair) { return half_fma(repeat_half(pair, true), 0x3c003c00, 0); }

// Each code picks a byte from a table of the group's sixteen values.
struct Folder {
  u32 table[4];

  Folder() = default;
  INLINE Folder(u32 words, bool second) {
    // In float16, (code - zero) * multiplier / 16 is exact, so each entry is rounded once. The bits 0x6400 + n
    // are 1024 + n, and with its sign bit flipped the multiplier is 512 more.
    const u32 step = half_fma((words >> 4 & 0x03ff03ff) ^ 0x66006600, 0x2c002c00, 0xd600d600);  // x / 16 - 96
    const u32 minus_zero = half_fma(words & 0x000f000f | 0x64006400, 0xbc00bc00, 0x64006400);   // 1024 - x
    const u32 steps = repeat_half(step, second), bases = repeat_half(half_fma(minus_zero, step, 0), second);
    constexpr u32 CODES[8] = {0x3c000000, 0x42004000, 0x45004400, 0x47004600,  // 0 to 15, as float16 pairs
                              0x48804800, 0x49804900, 0x4a804a00, 0x4b804b00};
#pragma unroll
    for (int i = 0; i < 4; ++i)
      asm("{ .reg .b16 a, b; cvt.rn.satfinite.e4m3x2.f16x2 a, %1; cvt.rn.satfinite.e4m3x2.f16x2 b, %2; mov.b32 %0, {a, "
          "b}; }"
          : "=r"(table[i])
          : "r"(half_fma(CODES[2 * i], steps, bases)), "r"(half_fma(CODES[2 * i + 1], steps, bases)));
  }

  template <int HIGH>
  INLINE u32 half(u32 codes) const {
    // Three bits choose within each half of the table, and the fourth between the halves.
    u32 within = codes & 0x77777777, between;
    asm("lop3.b32 %0, %1, 0x44444444, 0x32103210, 0xea;" : "=r"(between) : "r"(codes >> 1));  // a & b | c
    if (HIGH) within = high_half(within), between = high_half(between);
    return permute(permute(table[0], table[1], within), permute(table[2], table[3], within), between);
  }
};

#else

// Two codes at a time, in 16-bit lanes: the top byte of 16 * ((code - zero) * multiplier + 8) + 8. The last 8
// absorbs any carry or borrow between the lanes.
struct Folder {
  u32 multiplier, sixteen_times, offsets;

  Folder() = default;
  INLINE Folder(int words, bool second) {
    const int word = second ? words >> 16 : short(words);
    multiplier = word >> 4, sixteen_times = word & ~15;
    offsets = permute(136 - (word & 15) * sixteen_times, 0, 0x1010);
  }

  template <int HIGH>
  INLINE u32 half(u32 codes) const {
    const u32 mask = HIGH ? 0x00f000f0 : 0x000f000f, factor = HIGH ? multiplier : sixteen_times;
    return permute((codes & mask) * factor + offsets, (codes >> 8 & mask) * factor + offsets, 0x7351);
  }
};

#endif
