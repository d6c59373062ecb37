// A `Dot` sums 16 weight rows times one token over some warp tiles, for moe_decode_gemv.cuh.
//
// Thread 4 g + t has rows g and g + 8, and of each the 16 bytes of codes for columns 16 t to 16 t + 15 and for the
// same 64 further on. Those are its two halves, and each lies within one group.

constexpr int HALF_WORDS = word_of(0) == word_of(64) ? 1 : 2;  // the scale words that a thread needs

struct Tile {
  u32 codes[2][4];        // for each row
  int words[HALF_WORDS];  // for each half
};

#if FP4 || FP8

constexpr bool NEEDS_INPUT_SUMS = false;

// All eight columns of the MMAs hold the token.
struct Dot {
  Acc sums[4];

  INLINE void clear() { sums[0] = sums[1] = sums[2] = sums[3] = 0; }

  // `inputs` is the address of this thread's first column.
  INLINE void add(const Tile& tile, u32 inputs, u32 unused) {
    u32 x[2][4];
    load_words(x[0], inputs), load_words(x[1], inputs + 64);
    const Dequantizer low[2] = {{tile.words[0], false}, {tile.words[0], true}};
    const Dequantizer high[2] = {{tile.words[HALF_WORDS - 1], false}, {tile.words[HALF_WORDS - 1], true}};
#pragma unroll
    for (int pair = 0; pair < 4; pair += 2) {
      u32 weights[2][4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        weights[0][i] = low[i % 2].half<0>(tile.codes[i % 2][pair + i / 2]);
        weights[1][i] = high[i % 2].half<1>(tile.codes[i % 2][pair + i / 2]);
      }
      mma(sums, weights[0], x[0] + pair), mma(sums, weights[1], x[1] + pair);
    }
  }

  // Whether this thread has a part of its rows' sums, and that part.
  static INLINE bool has_part() { return threadIdx.x % 4 == 0; }
  INLINE Acc part(int row) const { return sums[2 * row]; }
};

#else

constexpr bool NEEDS_INPUT_SUMS = true;

// INT4 with INT8 gets the GEMM's sums without making its weights, in fewer instructions. With m the multiplier,
//
//     16 * weight = m * code - offset + rest,    offset = m * zero + 7,    rest = (offset - m * code) mod 16.
//
// The last needs only the low four bits of m and of the offset, so one multiplication gives four rests. The MMAs take
// codes and rests as they lie in their bytes, which makes the second half's sums 16 times too large. The token is zero
// but for thread t's halves in columns 2 t and 2 t + 1, so each thread gets the sums over its own columns.
struct Dot {
  const u32 column = in_register(threadIdx.x % 32 / 4 - threadIdx.x % 4 * 2);  // the one that it feeds, less 2 t
  u32 x[2][4] = {};
  int totals[2], rests[4];

  INLINE void clear() { totals[0] = totals[1] = rests[0] = rests[1] = rests[2] = rests[3] = 0; }

  // `input_sums` is the address of minus the token's sums over this thread's halves.
  INLINE void add(const Tile& tile, u32 inputs, u32 input_sums) {
    load_words_if(column == 0, x[0], inputs), load_words_if(column == 1, x[1], inputs + 64);
    int x_sums[2], sums[4] = {}, multipliers[2][2], offsets[2][2];
    load_words(x_sums, input_sums);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const u32 mask = 0x0f0f0f0f << 4 * half, ones = 0x01010101 << 4 * half;
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const int words = tile.words[half % HALF_WORDS], word = row ? words >> 16 : short(words);
        multipliers[half][row] = word >> 4, offsets[half][row] = (word >> 4) * (word & 15) + 7;
      }
#pragma unroll
      for (int pair = 0; pair < 4; pair += 2) {
        u32 codes[4], rest[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          codes[i] = tile.codes[i % 2][pair + i / 2] & mask;
          rest[i] = ~(codes[i] * (multipliers[half][i % 2] & 15) + (~offsets[half][i % 2] & 15) * ones) & mask;
        }
        mma_unsigned(sums, codes, x[half] + pair), mma_unsigned(rests, rest, x[half] + pair);
      }
    }
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int low = sums[2 * row], high = sums[2 * row + 1] >> 4;
      if constexpr (HALF_WORDS == 1) {
        totals[row] = opaque(totals[row] + multipliers[0][row] * (low + high));
        totals[row] = opaque(totals[row] + offsets[0][row] * (x_sums[0] + x_sums[1]));
      } else {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          totals[row] = opaque(totals[row] + multipliers[half][row] * (half ? high : low));
          totals[row] = opaque(totals[row] + offsets[half][row] * x_sums[half]);
        }
      }
    }
  }

  static INLINE bool has_part() { return true; }
  INLINE int part(int row) const { return totals[row] + rests[2 * row] + (rests[2 * row + 1] >> 4) >> 4; }
};

#endif
