// The tensor cores' instruction of sm_80, which takes FP8 from sm_89.

#if FP8
using Acc = float;
#define MMA "f32.e4m3.e4m3.f32"
#define ACC "+f"
#else
using Acc = int;
#define MMA "s32.s8.s8.s32"
#define ACC "+r"
#endif

// d += a * b, for 16 weight rows, 8 tokens and 32 of K.
INLINE void mma(Acc* d, const u32* a, const u32* b) {
  asm("mma.sync.aligned.m16n8k32.row.col." MMA " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : ACC(d[0]), ACC(d[1]), ACC(d[2]), ACC(d[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

// The same for unsigned weights and INT8 tokens.
INLINE void mma_unsigned(int* d, const u32* a, const u32* b) {
  asm("mma.sync.aligned.m16n8k32.row.col.s32.u8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

// The same for 16 of K, in bfloat16 if IS_BF16 and float16 otherwise.
template <bool IS_BF16>
INLINE void mma_16_bits(float* d, const u32* a, const u32* b) {
#define MMA_16_BITS(TYPE)                                                                        \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE ".f32 "                             \
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                          \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                                           \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if constexpr (IS_BF16) MMA_16_BITS("bf16");
  else MMA_16_BITS("f16");
}

// One of the two, for 32 bytes of K in operands of this width.
template <int WIDTH>
struct Product {
  using Sum = Acc;
  static INLINE void add(Sum* d, const u32* a, const u32* b) { mma(d, a, b); }
};

template <>
struct Product<16> {
  using Sum = float;
  static INLINE void add(Sum* d, const u32* a, const u32* b) { mma_16_bits<BF16>(d, a, b); }
};
