// The warps of gemm.cu that empty the pipeline: they dequantize weights and issue the MMAs.

using Weights = WeightFragments<FRAGS_N>;

// For M tokens. While a unit is multiplied, the next is dequantized and the one after is loaded.
// The last step loads its own stage again, and drops that.
template <int M>
INLINE void mainloop(Accumulators& acc, Weights& weights, Pipeline& pipeline, int steps) {
  constexpr int UNITS = Weights::UNITS;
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
INLINE void mainloop_for_rows(int rows, Accumulators& acc, Weights& weights, Pipeline& pipeline, int steps) {
  constexpr int MIDDLE = (LOW + HIGH) / 32 * 16;
  if constexpr (LOW == HIGH) mainloop<LOW>(acc, weights, pipeline, steps);
  else if (rows <= MIDDLE) mainloop_for_rows<LOW, MIDDLE>(rows, acc, weights, pipeline, steps);
  else mainloop_for_rows<MIDDLE + 16, HIGH>(rows, acc, weights, pipeline, steps);
}
