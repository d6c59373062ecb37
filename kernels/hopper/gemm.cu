// out[r] = epilogue(x[sources[r]] @ weight[expert of r].T) * row_scales[sources[r]], for Hopper.
//
// Weights are the MMA's register operand and tokens its shared-memory operand, so a tile is as many tokens
// wide as it really has, in steps of 16. One warp streams weights into a ring of stages, others gather token
// rows into it, and each warp group unpacks its next operands while its last are being multiplied.
//
// gemm.py defines FP8, BF16, GROUP, GATED, QUANTIZED (write 8 bits with a static scale), the fields of
// `tiles.HopperTile` in capitals, SHARED_BYTES, and `mma` for every width.

#include "ptx.cuh"
#include "mma.cuh"
#include "unpack.cuh"
#include "rounding.cuh"
#include "work.cuh"
#include "producers.cuh"
#include "inner_loop.cuh"
#include "epilogue.cuh"

// With K split over a cluster, its first block adds the others' sums to its own, in order. True in that block.
INLINE bool join(Sums& sums) {
  constexpr int QUADS = SLABS * TOKENS / 8;
  Sum* const flat = sums[0];
  if (const int rank = blockIdx.x % SPLIT) {
#pragma unroll
    for (int i = 0; i < QUADS; ++i)
      send_to_first(address(&shared->partial[((rank - 1) * QUADS + i) * 32 * WARPS + threadIdx.x]), flat + 4 * i,
                    address(&shared->joined));
    return false;
  }
  barrier_wait(address(&shared->joined), 0);
#pragma unroll
  for (int i = 0; i < (SPLIT - 1) * QUADS; ++i) {
    const Quad other = shared->partial[i * 32 * WARPS + threadIdx.x];
#pragma unroll
    for (int j = 0; j < 4; ++j) flat[i % QUADS * 4 + j] += other.sums[j];
  }
  return true;
}

INLINE void consume(const Problem& p, Ring ring, int steps) {
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
  Sums sums = {};
  for_each_work(p, [&](const Work& work) {
    Unpacker weights(warp, lane);
    barrier_wait(ring.filled(), ring.lap);
    weights.load(ring, 0), weights.load(ring, 1);
    float scales[SLABS][2];
#pragma unroll
    for (int i = 0; i < 2 * SLABS; ++i)
      scales[i / 2][i % 2] = shared->channel_scales[ring.stage][warp * SLABS * 16 + 8 * i + lane / 4];
#pragma unroll
    for (int i = 0; i < TOKENS; i += 32)
      if (i + lane < TOKENS) shared->row_scales[warp][i + lane] = shared->new_row_scales[ring.stage][i + lane];
    __syncwarp();
    weights.unpack(0);
    multiply_rows<16, TOKENS>(work.rows, sums, weights, ring, steps);
    if (SPLIT == 1 || join(sums)) finish(p, work, sums, scales, warp, lane);
  });
}

extern "C" __global__
#if SPLIT > 1
__cluster_dims__(SPLIT, 1, 1)
#endif
__launch_bounds__(THREADS, RESIDENT) void gemm(const __grid_constant__ Problem p) {
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  const Steps steps(p);
  if (threadIdx.x < STAGES) {
    if (address(shared) % 1024) __trap();
    barrier_init(address(&shared->filled[threadIdx.x]), 1 + 32 * GATHER_WARPS);
    barrier_init(address(&shared->emptied[threadIdx.x]), 32 * WARPS);
    if (SPLIT > 1 && threadIdx.x == 0) barrier_init(address(&shared->joined), 1);
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  }
  if constexpr (SPLIT > 1) asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
  else __syncthreads();
  if (SPLIT > 1 && threadIdx.x == 0) barrier_expect(address(&shared->joined), PARTIAL_QUADS * sizeof(Quad));
  if (warp >= WARPS) {
    if constexpr (MOVES_REGISTERS) asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    if (warp == WARPS) fetch_early(p, steps);
    if (warp > WARPS || !p.tiles_are_settled) await_predecessor();
    if (warp > WARPS && !p.releases_late) release_successor();
    if (warp > WARPS) gather_tokens(p, Ring{}, steps, threadIdx.x - 32 * (WARPS + 1));
    else stream_weights(p, Ring{}, steps), release_successor();
  } else {
    if constexpr (MOVES_REGISTERS) asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    await_predecessor();
    consume(p, Ring{}, steps.count);
  }
}
