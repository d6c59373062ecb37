// The warps of gemm.cu that empty the ring: they unpack weights and issue the MMAs.

// A warp owns SLABS slabs of 16 consecutive weight rows; a thread, rows lane / 4 and 8 more.
using Sums = Sum[SLABS][TOKENS / 2];

// A stage is unpacked in units: columns 32 h to 32 h + 31 of one slab, and the same 64 further on.
struct Unpacker {
  static constexpr int UNITS = 2 * SLABS, HALVES = GROUP == 128 ? 1 : 2;
  u32 code_place, word_place;
  u32 codes[UNITS][4];
  int words[SLABS][GROUPS];
  Folder folders[HALVES][2];
  u32 operands[2][8];  // one is filled while the tensor core reads the other

  INLINE Unpacker(int warp, int lane) {
    const int block = warp * SLABS / 4, slab = warp * SLABS % 4;
    code_place = block * 4096 + lane / 16 * 1024 + (slab * 16 + lane % 16) * 16;
    word_place = (block * GROUPS * 32 + slab * 8 + lane / 4) * 4;
  }

  INLINE void load(const Ring& ring, int unit) {
    const int s = unit / 2, h = unit % 2;
#pragma unroll
    for (int g = 0; g < GROUPS; ++g)
      if (h == (GROUP == 32 ? g % 2 : 0))
        words[s][g] = load_word(ring.address(shared->scales[ring.stage]) + word_place + g * 128 + s * 32);
    load_matrices(codes[unit], ring.address(shared->codes[ring.stage]) + code_place + s * 256 + h * 2048);
  }

  INLINE void unpack(int unit) {
    const int s = unit / 2, h = unit % 2;
#pragma unroll
    for (int i = 0; i < 2 * HALVES; ++i)
      if (h == 0 || GROUP == 32) folders[i / 2][i % 2] = Folder(words[s][(i / 2 * 64 + 32 * h) / GROUP], i % 2);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      operands[h][i] = folders[0][i % 2].half<0>(codes[unit][i]);
      operands[h][4 + i] = folders[HALVES - 1][i % 2].half<1>(codes[unit][i]);
    }
  }
};

// The inner loop, for WIDTH tokens. While a unit is multiplied, the next is unpacked and the one after is loaded.
// The last step loads its own stage again, and drops that.
template <int WIDTH>
INLINE void multiply(Sums& sums, Unpacker& weights, Ring& ring, int steps) {
  constexpr int UNITS = Unpacker::UNITS;
  const auto pin_sums = [&] {
#pragma unroll
    for (int i = 0; i < SLABS * WIDTH / 2; ++i) pin(sums[i / (WIDTH / 2)][i % (WIDTH / 2)]);
  };
  u32 in_use = 0;
  pin_sums();
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    const Ring now = ring;
    const u64 tokens = swizzled_operand(now.address(shared->tokens[now.stage]));
    ring.advance();
    const bool ready = barrier_passed(ring.filled(), ring.lap) || step + 1 == steps;
    const Ring next = step + 1 == steps ? now : ring;
#pragma unroll
    for (int unit = 0; unit < UNITS; ++unit) {
      const int s = unit / 2, h = unit % 2;
      mma_begin();
      mma<WIDTH>(sums[s], weights.operands[h], tokens + 2 * h, h > 0 || step > 0);
      mma<WIDTH>(sums[s], weights.operands[h] + 4, tokens + 2 * h + 4, true);
      mma_commit();
      if (unit + 2 == UNITS) barrier_wait_unless(ready, ring.filled(), ring.lap);
      weights.load(unit + 2 < UNITS ? now : next, (unit + 2) % UNITS);
      mma_wait<1>();
      if (!DRAINS && unit == 0) barrier_arrive_if(step > 0, in_use);
      if (unit + 1 < UNITS) weights.unpack(unit + 1);
      else if (step + 1 < steps) weights.unpack(0), keep_here(weights.operands[0]);
    }
    in_use = now.emptied();
    if constexpr (DRAINS) mma_wait<0>(), barrier_arrive_if(true, in_use);
  }
  if constexpr (!DRAINS) mma_wait<0>(), barrier_arrive_if(true, in_use);
  pin_sums();
}

// Takes the narrowest width from LOW to HIGH that holds the rows.
template <int LOW, int HIGH>
INLINE void multiply_rows(int rows, Sums& sums, Unpacker& weights, Ring& ring, int steps) {
  constexpr int MIDDLE = (LOW + HIGH) / 32 * 16;
  if constexpr (LOW == HIGH) multiply<LOW>(sums, weights, ring, steps);
  else if (rows <= MIDDLE) multiply_rows<LOW, MIDDLE>(rows, sums, weights, ring, steps);
  else multiply_rows<MIDDLE + 16, HIGH>(rows, sums, weights, ring, steps);
}
