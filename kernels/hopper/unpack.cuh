// Four-bit codes to 8-bit tensor-core operands, with the group's scale folded in. See folding.py and layout.py.
// A `Folder` is made from one row's scale word, `multiplier * 16 + zero`. From a word of eight codes, `half<0>`
// gives the four weights of the block's first 64 columns, and `half<1>` the four of its last.

#if FP8

// Each code picks a byte from a table of the group's sixteen values.
struct Folder {
  u32 table[4];

  INLINE Folder(int word) {
    // In float16, (code - zero) * multiplier / 16 is exact, so each entry is rounded once.
    const float step = (word >> 4) * 0.0625f, base = -(word & 15) * step;
    const u32 steps = narrow_pair<false>(step, step), bases = narrow_pair<false>(base, base);
    constexpr u32 CODES[8] = {0x3c000000, 0x42004000, 0x45004400, 0x47004600,  // 0 to 15, as float16 pairs
                              0x48804800, 0x49804900, 0x4a804a00, 0x4b804b00};
#pragma unroll
    for (int i = 0; i < 4; ++i)
      asm("{ .reg .b32 a, b; .reg .b16 c, d; fma.rn.f16x2 a, %1, %3, %4; fma.rn.f16x2 b, %2, %3, %4;"
          "cvt.rn.satfinite.e4m3x2.f16x2 c, a; cvt.rn.satfinite.e4m3x2.f16x2 d, b; mov.b32 %0, {c, d}; }"
          : "=r"(table[i]) : "r"(CODES[2 * i]), "r"(CODES[2 * i + 1]), "r"(steps), "r"(bases));
  }

  template <int HIGH>
  INLINE u32 half(u32 codes) const {
    // Three bits choose within each half of the table, and the fourth between the halves.
    u32 within = codes & 0x77777777, between;
    asm("lop3.b32 %0, %1, 0x44444444, 0x32103210, 0xea;" : "=r"(between) : "r"(codes >> 1));  // a & b | c
    if (HIGH) within >>= 16, between >>= 16;
    return permute(permute(table[0], table[1], within), permute(table[2], table[3], within), between);
  }
};

#else

// Two codes at a time, in 16-bit lanes: the top byte of 16 * ((code - zero) * multiplier + 8) + 8. The last 8
// absorbs any carry or borrow between the lanes.
struct Folder {
  u32 multiplier, sixteen_times, offsets;

  INLINE Folder(int word) : multiplier(word >> 4), sixteen_times(word & ~15) {
    offsets = permute(136 - (word & 15) * sixteen_times, 0, 0x1010);
  }

  template <int HIGH>
  INLINE u32 half(u32 codes) const {
    const u32 mask = HIGH ? 0x00f000f0 : 0x000f000f, factor = HIGH ? multiplier : sixteen_times;
    return permute((codes & mask) * factor + offsets, (codes >> 8 & mask) * factor + offsets, 0x7351);
  }
};

#endif
