// The `Gemm` of gemm/problem.py, for Hopper.
//
// Weights are the MMA's register operand and tokens its shared-memory operand, so a tile multiplies only as many
// tokens as it has, 8 or a multiple of 16. One warp streams weights into a pipeline of stages, others gather token
// rows into it, and each warp group dequantizes its next operands while its last are being multiplied.
//
// `build` in gemm.py defines the macros, and generates wgmma.cuh.

#include "common/ptx.cuh"
#include "common/pdl.cuh"
#include "common/dequantize.cuh"
#include "common/activation.cuh"
#include "common/rounding.cuh"
#include "sm90/ptx.cuh"
#include "sm90/wgmma.cuh"
#include "common/gemm_work.cuh"
#include "common/gemm_weights.cuh"
#include "sm90/scheduler.cuh"
#include "sm90/producers.cuh"
#include "sm90/mainloop.cuh"
#include "common/gemm_epilogue.cuh"

// Split-K over a cluster: its first block adds the others' sums to its own, in order. True in that block.
INLINE bool reduce_split_k(Accumulators& acc) {
  constexpr int QUADS = FRAGS_N * TILE_M / 8;
  Acc* const flat = acc[0];
  if (const int rank = blockIdx.x % SPLIT_K) {
#pragma unroll
    for (int i = 0; i < QUADS; ++i)
      send_to_first(address(&shared->partial[((rank - 1) * QUADS + i) * 32 * WARPS + threadIdx.x]), flat + 4 * i,
                    address(&shared->reduced));
    return false;
  }
  mbarrier_wait(address(&shared->reduced), 0);
#pragma unroll
  for (int i = 0; i < (SPLIT_K - 1) * QUADS; ++i) {
    const Quad other = shared->partial[i * 32 * WARPS + threadIdx.x];
#pragma unroll
    for (int j = 0; j < 4; ++j) flat[i % QUADS * 4 + j] += other.acc[j];
  }
  return true;
}

INLINE void consume(const Params& p, Pipeline pipeline, int steps) {
  const int warp = warp_number(), lane = threadIdx.x % 32;
  Accumulators acc = {};
  for_each_tile([&](const WorkTile& work) {
    Weights weights(warp, lane);
    mbarrier_wait(pipeline.full(), pipeline.phase);
    weights.load(pipeline, 0), weights.load(pipeline, 1);
    float scales[FRAGS_N][2];
#pragma unroll
    for (int i = 0; i < 2 * FRAGS_N; ++i)
      scales[i / 2][i % 2] = shared->channel_scales[pipeline.stage][warp * FRAGS_N * 16 + 8 * i + lane / 4];
#pragma unroll
    for (int i = 0; i < TILE_M; i += 32)
      if (i + lane < TILE_M) shared->row_scales[warp][i + lane] = shared->new_row_scales[pipeline.stage][i + lane];
    __syncwarp();
    weights.dequantize(0);
    // Only where most tiles have so few rows: two loops that take turns are slower than the wider alone.
    const bool narrow = TILE_M == 16 && SPLIT_K == 1 && work.rows <= 8 && p.m <= 4 * p.experts;
    if (narrow) mainloop<8>(acc, weights, pipeline, steps);
    else mainloop_for_rows<16, TILE_M>(work.rows, acc, weights, pipeline, steps);
    if (SPLIT_K == 1 || reduce_split_k(acc))
      epilogue(p, work, acc, scales, [&] { return shared->row_scales[warp]; }, warp, lane);
  });
}

extern "C" __global__
#if SPLIT_K > 1
__cluster_dims__(SPLIT_K, 1, 1)
#endif
__launch_bounds__(THREADS, CTAS_PER_SM) void gemm(const __grid_constant__ Params p) {
  const int warp = warp_number();
  const KSteps steps(p);
  if (threadIdx.x < STAGES) {
    if (address(shared) % 1024) __trap();
    mbarrier_init(address(&shared->full[threadIdx.x]), 1 + 32 * GATHER_WARPS);
    mbarrier_init(address(&shared->empty[threadIdx.x]), 32 * WARPS);
    if (SPLIT_K > 1 && threadIdx.x == 0) mbarrier_init(address(&shared->reduced), 1);
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  }
  if (const u32 i = threadIdx.x - 64; i < POSTS) {
    mbarrier_init(address(&shared->posted[i]), 1);
    mbarrier_init(address(&shared->taken[i]), 32 * (WARPS + GATHER_WARPS));
  }
  if constexpr (SPLIT_K > 1) asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
  else __syncthreads();
  if (SPLIT_K > 1 && threadIdx.x == 0) mbarrier_expect_tx(address(&shared->reduced), PARTIAL_QUADS * sizeof(Quad));
  if (warp >= WARPS) {
    if constexpr (MOVES_REGISTERS) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(PRODUCER_REGISTERS));
    if (warp == WARPS) prefetch_weights(p, steps);
    if (warp > WARPS || !p.tiles_are_settled) pdl_wait();
    if (warp > WARPS && !p.launches_dependents_late) pdl_wait_and_launch_dependents();
    if (warp > WARPS) gather_tokens(p, Pipeline{}, steps, threadIdx.x - 32 * (WARPS + 1));
    else stream_weights(p, Pipeline{}, steps), prefetch_next_weights(p), pdl_wait_and_launch_dependents();
  } else {
    if constexpr (MOVES_REGISTERS) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(CONSUMER_REGISTERS));
    pdl_wait();
    consume(p, Pipeline{}, steps.count);
  }
}
