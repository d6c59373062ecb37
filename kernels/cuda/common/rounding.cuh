// The rounding to 8 bits that the GEMM and the decode kernels must do alike.

// Four 16-bit values, times `factor`, as four bytes.
INLINE u32 quantize_four(u32 low, u32 high, float factor) {
  const float v[4] = {widen<BF16>(low) * factor, widen<BF16>(low >> 16) * factor, widen<BF16>(high) * factor,
                      widen<BF16>(high >> 16) * factor};
  u32 bytes = 0;
  if constexpr (FP8) {
    asm("{ .reg .b16 a, b; cvt.rn.satfinite.e4m3x2.f32 a, %2, %1; cvt.rn.satfinite.e4m3x2.f32 b, %4, %3;"
        "mov.b32 %0, {a, b}; }" : "=r"(bytes) : "f"(v[0]), "f"(v[1]), "f"(v[2]), "f"(v[3]));
  } else {
    u32 whole[4];  // adding 1.5 * 2^23 rounds into the low byte, at eight times the rate of a conversion
#pragma unroll
    for (int i = 0; i < 4; ++i) whole[i] = __float_as_uint(fminf(fmaxf(v[i], -127.0f), 127.0f) + 12582912.0f);
    bytes = prmt(prmt(whole[0], whole[1], 0x40), prmt(whole[2], whole[3], 0x40), 0x5410);
  }
  return bytes;
}
