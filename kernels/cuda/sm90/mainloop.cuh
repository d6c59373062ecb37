// The warps of gemm.cu that empty the pipeline: they dequantize weights and issue the MMAs.

// A warp owns FRAGS_N fragments of 16 consecutive weight rows; a thread, rows lane / 4 and 8 more.
using Accumulators = Acc[FRAGS_N][TILE_M / 2];

// A stage is dequantized in units: columns 32 h to 32 h + 31 of one fragment, and the same 64 further on.
struct WeightFragments {
  static constexpr int UNITS = 2 * FRAGS_N;
  u32 code_place, word_place;
  u32 codes[UNITS][4];
  int words[FRAGS_N][WORDS];
  Dequantizer dequantizers[WORDS][2];
  u32 operands[2][8];  // one is filled while the tensor core reads the other

  INLINE WeightFragments(int warp, int lane) {
    const int block = warp * FRAGS_N / 4, frag = warp * FRAGS_N % 4;
    code_place = block * 4096 + lane / 16 * 1024 + (frag * 16 + lane % 16) * 16;
    word_place = (block * WORDS * 32 + frag * 8 + lane / 4) * 4;
  }

  // The `h` of the first unit that needs this scale word.
  static INLINE constexpr int first_use(int word) { return word * GROUP % 64 / 32; }

  INLINE void load(const Pipeline& pipeline, int unit) {
    const int s = unit / 2, h = unit % 2;
#pragma unroll
    for (int g = 0; g < WORDS; ++g)
      if (h == first_use(g))
        words[s][g] = load_word(pipeline.address(shared->scales[pipeline.stage]) + word_place + g * 128 + s * 32);
    ldmatrix(codes[unit], pipeline.address(shared->codes[pipeline.stage]) + code_place + s * 256 + h * 2048);
  }

  INLINE void dequantize(int unit) {
    const int s = unit / 2, h = unit % 2;
#pragma unroll
    for (int i = 0; i < 2 * WORDS; ++i)
      if (h == first_use(i / 2)) dequantizers[i / 2][i % 2] = Dequantizer(words[s][i / 2], i % 2);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int column = 32 * h + i / 2 * 16;
      operands[h][i] = dequantizers[word_of(column)][i % 2].half<0>(codes[unit][i]);
      operands[h][4 + i] = dequantizers[word_of(64 + column)][i % 2].half<1>(codes[unit][i]);
    }
  }
};

// For M tokens. While a unit is multiplied, the next is dequantized and the one after is loaded.
// The last step loads its own stage again, and drops that.
template <int M>
INLINE void mainloop(Accumulators& acc, WeightFragments& weights, Pipeline& pipeline, int steps) {
  constexpr int UNITS = WeightFragments::UNITS;
  const auto pin_sums = [&] {
#pragma unroll
    for (int i = 0; i < FRAGS_N * M / 2; ++i) pin(acc[i / (M / 2)][i % (M / 2)]);
  };
  u32 in_use = 0;
  pin_sums();
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    const Pipeline now = pipeline;
    const u64 tokens = swizzled_operand(now.address(shared->tokens[now.stage]));
    pipeline.advance();
    const bool ready = mbarrier_test(pipeline.full(), pipeline.phase) || step + 1 == steps;
    const Pipeline next = step + 1 == steps ? now : pipeline;
#pragma unroll
    for (int unit = 0; unit < UNITS; ++unit) {
      const int s = unit / 2, h = unit % 2;
      wgmma_fence();
      wgmma<M>(acc[s], weights.operands[h], tokens + 2 * h, h > 0 || step > 0);
      wgmma<M>(acc[s], weights.operands[h] + 4, tokens + 2 * h + 4, true);
      wgmma_commit();
      if (unit + 2 == UNITS) mbarrier_wait_unless(ready, pipeline.full(), pipeline.phase);
      weights.load(unit + 2 < UNITS ? now : next, (unit + 2) % UNITS);
      wgmma_wait<1>();
      if (!DRAINS && unit == 0) mbarrier_arrive_if(step > 0, in_use);
      if (unit + 1 < UNITS) weights.dequantize(unit + 1);
      else if (step + 1 < steps) weights.dequantize(0), keep_here(weights.operands[0]);
    }
    in_use = now.empty();
    if constexpr (DRAINS) wgmma_wait<0>(), mbarrier_arrive_if(true, in_use);
  }
  if constexpr (!DRAINS) wgmma_wait<0>(), mbarrier_arrive_if(true, in_use);
  pin_sums();
}

// Takes the smallest M from LOW to HIGH that holds the rows.
template <int LOW, int HIGH>
INLINE void mainloop_for_rows(int rows, Accumulators& acc, WeightFragments& weights, Pipeline& pipeline, int steps) {
  constexpr int MIDDLE = (LOW + HIGH) / 32 * 16;
  if constexpr (LOW == HIGH) mainloop<LOW>(acc, weights, pipeline, steps);
  else if (rows <= MIDDLE) mainloop_for_rows<LOW, MIDDLE>(rows, acc, weights, pipeline, steps);
  else mainloop_for_rows<MIDDLE + 16, HIGH>(rows, acc, weights, pipeline, steps);
}
