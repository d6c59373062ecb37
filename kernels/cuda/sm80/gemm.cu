// The `Gemm` of gemm/problem.py, on `mma.sync` and `cp.async`: for Ampere, Ada and consumer Blackwell.
//
// Weights are the MMA's 16-row operand, and a warp multiplies its own by all of a tile's tokens. So each weight is
// dequantized once for up to 128 tokens, and a tile multiplies only as many as it has, in steps of 16. Thread blocks
// are persistent, and every warp copies, dequantizes and multiplies.
//
// `build` in gemm.py defines the macros.

#include "common/ptx.cuh"
#include "common/pdl.cuh"
#include "common/dequantize.cuh"
#include "common/activation.cuh"
#include "common/rounding.cuh"
#include "common/mma.cuh"
#include "common/gemm_work.cuh"
#include "common/gemm_weights.cuh"
#include "sm80/pipeline.cuh"
#include "common/gemm_epilogue.cuh"

// One stage, for M tokens, in turns of 16 tokens by one unit's columns. A turn first loads the next one's tokens.
template <int M>
INLINE void multiply(Accumulators& acc, const Stage& stage, int warp, int lane) {
  constexpr int TURNS = M / 16;  // for each unit
  WeightFragments<1> weights[FRAGS_N];
  u32 x[2][2][4];
  const u32 place = address(stage.tokens) + lane % 8 * 128 + (lane / 8 % 2 + lane / 16 * 4 ^ lane % 8) * 16;
  const auto load_tokens = [&](int turn) {
#pragma unroll
    for (int i = 0; i < 2; ++i)
      ldmatrix(x[turn % 2][i], (place ^ turn / TURNS * 32) + (turn % TURNS * 16 + 8 * i) * 128);
  };
#pragma unroll
  for (int s = 0; s < FRAGS_N; ++s) {
    weights[s] = WeightFragments<1>(warp * FRAGS_N + s, lane);
    weights[s].load(stage, 0), weights[s].load(stage, 1);
  }
  load_tokens(0);
#pragma unroll
  for (int turn = 0; turn < 2 * TURNS; ++turn) {
    const int unit = turn / TURNS;
    if (turn + 1 < 2 * TURNS) load_tokens(turn + 1);
    __syncwarp();  // without this one and the one below, ptxas loads far ahead and spills registers
    if (turn % TURNS == 0)
#pragma unroll
      for (auto& fragment : weights) fragment.dequantize(unit);
#pragma unroll
    for (int half = 0; half < 2; ++half) {  // outermost, so that no MMA waits for the one before
#pragma unroll
      for (int i = 0; i < 2 * FRAGS_N; ++i)
        mma(acc[i / 2] + turn % TURNS * 8 + i % 2 * 4, weights[i / 2].operands[unit] + 4 * half,
            x[turn % 2][i % 2] + 2 * half);
      __syncwarp();
    }
  }
}

// Takes the smallest M from LOW to HIGH that holds the rows.
template <int LOW, int HIGH>
INLINE void multiply_rows(int rows, Accumulators& acc, const Stage& stage, int warp, int lane) {
  constexpr int MIDDLE = (LOW + HIGH) / 32 * 16;
  if constexpr (LOW == HIGH) multiply<LOW>(acc, stage, warp, lane);
  else if (rows <= MIDDLE) multiply_rows<LOW, MIDDLE>(rows, acc, stage, warp, lane);
  else multiply_rows<MIDDLE + 16, HIGH>(rows, acc, stage, warp, lane);
}

// The first set adds the others' sums to its own, in order. True in that set.
INLINE bool reduce_split_k(Accumulators& acc) {
  Acc *const flat = acc[0], *const partial = shared->partial + threadIdx.x % SET_THREADS;
  if (own_set())
#pragma unroll
    for (int i = 0; i < SUMS; ++i) partial[((own_set() - 1) * SUMS + i) * SET_THREADS] = flat[i];
  __syncthreads();
  if (own_set()) return false;
#pragma unroll
  for (int i = 0; i < (SPLIT_K - 1) * SUMS; ++i) flat[i % SUMS] += partial[i * SET_THREADS];
  return true;
}

// Warps leave their MMAs at different times, so copies that one issues afterwards overlap with another's MMAs. That
// takes a stage and some registers to spare.
constexpr bool FETCHES_LATE = STAGES > 2 && SUMS < 128;

extern "C" __global__ __launch_bounds__(THREADS, CTAS_PER_SM) void gemm(const __grid_constant__ Params p) {
  const int warp = threadIdx.x % SET_THREADS / 32, lane = threadIdx.x % 32;
  pdl_wait_and_launch_dependents();
  Fetcher fetcher(p);
#pragma unroll 1
  for (u32 stage = 0; stage < STAGES - 1; ++stage) fetcher.fetch(stage);
  for (u32 stage = 0, place = 0;; place = next_in_ring(place)) {
    const Header& header = shared->headers[place];
    Accumulators acc = {};
    int rows = 0, step = 0;
#pragma unroll 1
    do {
      cp_async_wait<STAGES - 2>();
      __syncthreads();  // this stage is whole, and the one before is free
      if (step == 0) rows = header.work.rows;
      if (rows == 0) return;
      if (!FETCHES_LATE) fetcher.fetch((stage ? stage : STAGES) - 1);
      if (SPLIT_K == 1 || first_column(step) < p.k)
        multiply_rows<16, TILE_M>(rows, acc, shared->stages[stage][own_set()], warp, lane);
      if (FETCHES_LATE) fetcher.fetch((stage ? stage : STAGES) - 1);
      stage = next_in_ring(stage);
    } while (++step < count_steps(p));
    if (SPLIT_K > 1 && !reduce_split_k(acc)) continue;
    float scales[FRAGS_N][2];
#pragma unroll
    for (int i = 0; i < 2 * FRAGS_N; ++i)
      scales[i / 2][i % 2] = header.channel_scales[warp * FRAGS_N * 16 + 8 * i + lane / 4];
    const WorkTile work = header.work;
    epilogue(p, work, acc, scales, [&] { return header.row_scales; }, warp, lane);
  }
}
