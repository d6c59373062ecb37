// The warps of gemm.cu that fill the ring: one with weights, the others with token rows.

// Where the weight ends within a tile, the stage keeps stale bytes, which reach no stored output.
INLINE void stream_weights(const Problem& p, Ring ring, Steps steps) {
  constexpr u32 SCALE_BYTES = GROUPS * 128;
  const u64 policy = cache_policy(p.weights_read_once);
  for_each_work(p, [&](const Work& work) {
    const u32 count = min(BLOCKS, p.blocks - work.block);
    const float* channel_scales = p.channel_scales + (i64(work.expert) * p.all_blocks + work.block) * 64;
    u64 block = (u64(work.expert) * steps.all + steps.first) * p.all_blocks + work.block;
#pragma unroll 1
    for (int step = 0; step < steps.count; ++step, block += p.all_blocks, ring.advance()) {
      barrier_wait(ring.emptied(), ring.lap ^ 1);
      if (elect_one()) {
        barrier_expect(ring.filled(), count * (4096 + SCALE_BYTES + (step ? 0 : 256)));
        if (step == 0)
          copy_bulk(ring.address(shared->channel_scales[ring.stage]), channel_scales, count * 256, ring.filled(),
                    policy);
        copy_bulk(ring.address(shared->codes[ring.stage]), p.values + block * 4096, count * 4096, ring.filled(),
                  policy);
        copy_bulk(ring.address(shared->scales[ring.stage]), p.group_scales + block * SCALE_BYTES, count * SCALE_BYTES,
                  ring.filled(), policy);
      }
    }
  });
}

// Memory is idle until the sort has ended. If most experts will be visited, any of their weights are worth fetching.
INLINE void fetch_early(const Problem& p, Steps steps) {
  const u32 pieces = p.experts * p.early_blocks;
  for (u32 i = blockIdx.x; i < pieces; i += gridDim.x)
    if (elect_one()) prefetch_bulk(p.values + (u64(i % p.experts) * steps.all * p.blocks + i / p.experts) * 4096, 4096);
}

// Eight threads copy a row's 128 bytes. Rows past the tile's last keep stale bytes, which reach no stored output.
INLINE void gather_tokens(const Problem& p, Ring ring, Steps steps, int thread) {
  constexpr int AT_ONCE = 4 * GATHER_WARPS, PASSES = (TOKENS + AT_ONCE - 1) / AT_ONCE;
  static_assert(2 * AT_ONCE % 8 == 0, "the swizzle must repeat every second pass");
  const int row = thread / 8, piece = thread % 8;
  const u32 places[2] = {u32(row * 128 + (piece ^ row % 8) * 16), u32(row * 128 + (piece ^ (row + AT_ONCE) % 8) * 16)};
  for_each_work(p, [&](const Work& work) {
    const int left = work.rows - row;
    u32 sources[PASSES];
#pragma unroll
    for (int i = 0; i < PASSES; ++i) {
      const int r = work.first + min(i * AT_ONCE + row, work.rows - 1);
      sources[i] = p.sources ? __ldcg(p.sources + r) : r;
    }
    barrier_wait(ring.emptied(), ring.lap ^ 1);
#pragma unroll
    for (int i = 0; i < PASSES; ++i)
      copy_4_if(piece == 0 && i * AT_ONCE < left, ring.address(shared->new_row_scales[ring.stage] + i * AT_ONCE + row),
                p.row_scales + sources[i] * p.row_scale_stride);
#pragma unroll
    for (u32& source : sources) source *= p.x_stride / 16;
#pragma unroll 1
    for (int step = 0; step < steps.count; ++step, ring.advance()) {
      const int column = (steps.first + step) * 128 + piece * 16;
      const bool inside = column < p.columns;
      const char* from = p.x + (inside ? column : 0);
      const u32 to = ring.address(shared->tokens[ring.stage]);
      barrier_wait(ring.emptied(), ring.lap ^ 1);
#pragma unroll
      for (int i = 0; i < PASSES; ++i)
        copy_16_if(i * AT_ONCE < left, to + places[i % 2] + i * AT_ONCE * 128, from, sources[i], inside ? 16 : 0);
      barrier_arrive_after_copies(ring.filled());
    }
  });
  await_copies();
}
