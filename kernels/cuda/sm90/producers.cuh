// The warps of gemm.cu that fill the pipeline: one with weights, the others with token rows.

// Where the weight ends within a tile, the stage keeps stale bytes, which reach no stored output.
INLINE void stream_weights(const Params& p, Pipeline pipeline, KSteps steps) {
  constexpr u32 SCALE_BYTES = WORDS * 128;
  const u64 policy = cache_policy(p.weights_read_once);
  schedule_tiles(p, steps, [&](const WorkTile& work) {
    const u32 count = min(BLOCKS_N, p.blocks_n - work.block);
    const float* channel_scales = p.channel_scales + (i64(work.expert) * p.weight_blocks_n + work.block) * 64;
    u64 block = (u64(work.expert) * steps.all + steps.first) * p.weight_blocks_n + work.block;
#pragma unroll 1
    for (int step = 0; step < steps.count; ++step, block += p.weight_blocks_n, pipeline.advance()) {
      mbarrier_wait(pipeline.empty(), pipeline.phase ^ 1);
      if (elect_one()) {
        mbarrier_expect_tx(pipeline.full(), count * (4096 + SCALE_BYTES + (step ? 0 : 256)));
        if (step == 0)
          cp_async_bulk(pipeline.address(shared->channel_scales[pipeline.stage]), channel_scales, count * 256,
                        pipeline.full(), policy);
        cp_async_bulk(pipeline.address(shared->codes[pipeline.stage]), p.values + block * 4096, count * 4096,
                      pipeline.full(), policy);
        cp_async_bulk(pipeline.address(shared->scales[pipeline.stage]), p.group_scales + block * SCALE_BYTES,
                      count * SCALE_BYTES, pipeline.full(), policy);
      }
    }
  });
}

// Memory is idle until the sort has ended. If most experts will be visited, any of their weights are worth fetching.
INLINE void prefetch_weights(const Params& p, KSteps steps) {
  const u32 pieces = p.experts * p.prefetch_blocks;
  for (u32 i = blockIdx.x; i < pieces; i += gridDim.x)
    if (elect_one())
      prefetch_bulk(p.values + (u64(i % p.experts) * steps.all * p.blocks_n + i / p.experts) * 4096, 4096);
}

// Memory falls idle as the thread blocks run out of tiles. The next GEMM will start with these experts.
INLINE void prefetch_next_weights(const Params& p) {
  if (!p.next_prefetch_blocks) return;
  const u32 first = blockIdx.x * p.next_prefetch_blocks, tile = first / p.next_expert_blocks;
  const u32 within = first % p.next_expert_blocks, count = min(p.next_prefetch_blocks, p.next_expert_blocks - within);
  const u64 block = u64(look_up(p, tile).x) * p.next_expert_blocks + within;
  if (tile < __ldcg(&p.tiles->x) && elect_one()) prefetch_bulk(p.next_values + block * 4096, count * 4096);
}

// Eight threads copy a row's 128 bytes. Rows past the tile's last keep stale bytes, which reach no stored output.
INLINE void gather_tokens(const Params& p, Pipeline pipeline, KSteps steps, int thread) {
  constexpr int AT_ONCE = 4 * GATHER_WARPS, PASSES = (TILE_M + AT_ONCE - 1) / AT_ONCE;
  static_assert(2 * AT_ONCE % 8 == 0, "the swizzle must repeat every second pass");
  const int row = thread / 8, piece = thread % 8;
  const u32 places[2] = {u32(row * 128 + (piece ^ row % 8) * 16), u32(row * 128 + (piece ^ (row + AT_ONCE) % 8) * 16)};
  for_each_tile([&](const WorkTile& work) {
    const int left = work.rows - row;
    u32 sources[PASSES];
#pragma unroll
    for (int i = 0; i < PASSES; ++i) {
      const int r = work.first + min(i * AT_ONCE + row, work.rows - 1);
      sources[i] = p.sources ? __ldcg(p.sources + r) : r;
    }
    mbarrier_wait(pipeline.empty(), pipeline.phase ^ 1);
#pragma unroll
    for (int i = 0; i < PASSES; ++i)
      cp_async_4_if(piece == 0 && i * AT_ONCE < left,
                    pipeline.address(shared->new_row_scales[pipeline.stage] + i * AT_ONCE + row),
                    p.row_scales + sources[i] * p.row_scale_stride);
#pragma unroll
    for (u32& source : sources) source *= p.x_stride / 16;
#pragma unroll 1
    for (int step = 0; step < steps.count; ++step, pipeline.advance()) {
      const int column = (steps.first + step) * 128 + piece * 16;
      const bool inside = column < p.k;
      const char* from = p.x + (inside ? column : 0);
      const u32 to = pipeline.address(shared->tokens[pipeline.stage]);
      mbarrier_wait(pipeline.empty(), pipeline.phase ^ 1);
#pragma unroll
      for (int i = 0; i < PASSES; ++i)
        cp_async_16_if(i * AT_ONCE < left, to + places[i % 2] + i * AT_ONCE * 128, from, sources[i], inside ? 16 : 0);
      cp_async_mbarrier_arrive(pipeline.full());
    }
  });
  cp_async_wait_all();
}
