// INT4's `Dequantizer`; see weights/fold.py. A row's half of a scale word is `multiplier * 16 + zero`.

#if FP8

// Each code picks a byte from a table of the group's sixteen values.
struct Dequantizer {
  u32 table[4];

  Dequantizer() = default;
  INLINE Dequantizer(int words, bool second) {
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
    return prmt(prmt(table[0], table[1], within), prmt(table[2], table[3], within), between);
  }
};

#else

// Two codes at a time, in 16-bit lanes: the top byte of 16 * ((code - zero) * multiplier + 8) + 8. The last 8
// absorbs any carry or borrow between the lanes.
struct Dequantizer {
  u32 multiplier, sixteen_times, offsets;

  Dequantizer() = default;
  INLINE Dequantizer(int words, bool second) {
    multiplier = (second ? words : words << 16) >> 20, sixteen_times = 16 * multiplier;
    const u32 zero = (second ? words >> 16 : words) & 15;
    u32 minus_zeros;  // opaque, or the compiler moves these products to the busy integer unit
    asm("mul.lo.u32 %0, %1, -0x00100010;" : "=r"(minus_zeros) : "r"(zero));
    offsets = minus_zeros * multiplier + 0x00880088;
  }

  template <int HIGH>
  INLINE u32 half(u32 codes) const {
    const u32 mask = HIGH ? 0x00f000f0 : 0x000f000f, factor = HIGH ? multiplier : sixteen_times;
    return prmt((codes & mask) * factor + offsets, (codes >> 8 & mask) * factor + offsets, 0x7351);
  }
};

#endif
