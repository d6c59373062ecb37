// A linear layer for a few tokens. Its weights [N, K] have BITS: INT8 with a scale for each channel, or the model's
// type. For INT8 it quantizes its input too, unless a norm has.
//
// Each thread block has some fragments of 16 weight rows, and a tile is a fragment by 128 bytes. The block numbers its
// tiles fragment by fragment, and each warp takes a run of them. It starts to fetch before the last kernel has ended.
//
// `build` in gemv.py defines the macros. TOKENS is the most tokens, and MAX_FRAGS a block's most fragments.

#include "common/ptx.cuh"
#include "common/pdl.cuh"
#include "common/rounding.cuh"
#include "common/mma.cuh"

struct Params {
  const char* x;
  const float* row_scales;  // null: x has 16 bits
  const char* values;
  const float* channel_scales;  // if BITS is 8
  const unsigned short* bias;   // may be null
  unsigned short* out;
  int tokens, n, scale_stride;
  u32 frags, longer_blocks;  // a thread block's fragments, and the first blocks that have one more
};

constexpr u32 ROW_BYTES = K * BITS / 8, STEPS = (ROW_BYTES + 127) / 128;
constexpr u32 PITCH = 128 + 16, INPUT_PITCH = 128 * STEPS + 16;  // so that `ldmatrix` meets no bank twice
using Sum = Product<BITS>::Sum;

struct alignas(128) Shared {
  char stages[WARPS][STAGES][16 * PITCH];
  char inputs[TOKENS * INPUT_PITCH];
  Sum sums[WARPS + MAX_FRAGS][TOKENS][16];  // no two runs' parts of fragments have the same `warp + frag`
  float channel_scales[16 * MAX_FRAGS];
  float row_scales[8];
  u32 largest[8];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);
extern __shared__ Shared shared[];

#include "common/input_rows.cuh"

// One warp's run of tiles.
struct Gemv {
  const u32 warp = warp_number(), lane = threadIdx.x % 32;
  const u32 to = in_register(address(shared->stages[warp]) + lane / 8 * PITCH + lane % 8 * 16);
  const char* values;
  u32 quota, begin, end;  // a warp's most tiles, and this one's

  INLINE Gemv(const char* block_values, u32 frags)
      : values(opaque(block_values + lane / 8 * ROW_BYTES)), quota((frags * STEPS + WARPS - 1) / WARPS),
        begin(warp * quota), end(min(begin + quota, frags * STEPS)) {}

  // Past the row's end its last weights come again, and meet zeros. See `cp_async_16_once` for `to`.
  INLINE void fetch(u32 tile, u32 to) const {
    const u32 column = tile % STEPS * 128 + lane % 8 * 16;
    const char* const from =
        opaque(values + (tile / STEPS * (16 * ROW_BYTES) + (ROW_BYTES % 128 ? min(column, ROW_BYTES - 16) : column)));
#pragma unroll
    for (int row = 0; row < 16; row += 4)
      cp_async_16_streaming_if(tile < end, to + row * PITCH, from + row * ROW_BYTES);
    cp_async_commit();
  }

  INLINE void start() const {
#pragma unroll
    for (int i = 0; i < STAGES; ++i) fetch(begin + i, to + i * 16 * PITCH);
  }

  INLINE void multiply() const {
    const u32 inputs = address(shared->inputs) + lane % TOKENS * INPUT_PITCH + lane / 8 * 16;
    Sum sums[2][4] = {};
#pragma unroll 1
    for (u32 tile = begin; tile < end; ++tile) {
      cp_async_wait<STAGES - 1>();
      __syncwarp();
      const u32 stage = (tile - begin) % STAGES * 16 * PITCH;
      const u32 rows = address(shared->stages[warp]) + stage + lane % 16 * PITCH + lane / 16 * 16;
#pragma unroll
      for (int byte = 0; byte < 128; byte += 64) {
        u32 w[2][4], x[4];
        ldmatrix(x, inputs + tile % STEPS * 128 + byte), ldmatrix(w[0], rows + byte), ldmatrix(w[1], rows + byte + 32);
        Product<BITS>::add(sums[0], w[0], x), Product<BITS>::add(sums[1], w[1], x + 2);
      }
      __syncwarp();
      fetch(tile + STAGES, in_register(to + stage));
      if (tile % STEPS == STEPS - 1 || tile + 1 == end)
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          if (const u32 token = lane % 4 * 2 + i % 2; token < TOKENS)
            shared->sums[warp + tile / STEPS][token][i / 2 * 8 + lane / 4] = sums[0][i] + sums[1][i];
          sums[0][i] = sums[1][i] = 0;
        }
    }
  }

  // Of one of the block's channels, a barrier after `multiply`. The order does not depend on the batch.
  INLINE Sum sum(u32 token, u32 channel) const {
    const u32 frag = channel / 16;
    Sum total = 0;
#pragma unroll
    for (u32 of_warp = 0; of_warp < WARPS; ++of_warp) {
      const bool has_part = of_warp * quota < (frag + 1) * STEPS && (of_warp + 1) * quota > frag * STEPS;
      total += has_part ? shared->sums[of_warp + frag][token][channel % 16] : 0;
    }
    return total;
  }
};

// For an x that has the weights' width. A thread has four loads in flight.
INLINE void copy_inputs(const Params& p) {
  constexpr u32 PIECES = ROW_BYTES / 16, PADDED = 8 * STEPS, THREADS = 32 * WARPS;
  const bool scaled = BITS == 8 && threadIdx.x < p.tokens;
  const float scale = scaled ? __ldcg(p.row_scales + threadIdx.x * p.scale_stride) : 0;
#pragma unroll 1
  for (u32 first = threadIdx.x; first < p.tokens * PADDED; first += 4 * THREADS) {
    uint4 pieces[4] = {};
#pragma unroll
    for (int j = 0; j < 4; ++j)
      if (const u32 i = first + j * THREADS; i < p.tokens * PADDED && i % PADDED < PIECES)
        pieces[j] = __ldcg(reinterpret_cast<const uint4*>(p.x) + i / PADDED * PIECES + i % PADDED);
#pragma unroll
    for (int j = 0; j < 4; ++j)
      if (const u32 i = first + j * THREADS; i < p.tokens * PADDED)
        reinterpret_cast<uint4*>(shared->inputs + i / PADDED * INPUT_PITCH)[i % PADDED] = pieces[j];
  }
  if (scaled) shared->row_scales[threadIdx.x] = scale;
}

#if BITS == 8
INLINE void load_inputs(const Params& p) {
  if (p.row_scales) return copy_inputs(p);
  InputRows<TOKENS, 32 * WARPS> rows(p.x);
  if (rows.row >= p.tokens) rows.skip();
  rows.request(), rows.measure();
  __syncthreads();
  const float scale = rows.dynamic_scale();
  rows.quantize(shared->inputs, scale, INPUT_PITCH);
  if (rows.first == 0) shared->row_scales[rows.row] = scale;
}
#else
INLINE void load_inputs(const Params& p) { copy_inputs(p); }
#endif

extern "C" __global__ __launch_bounds__(32 * WARPS, 4) void gemv(const __grid_constant__ Params p) {
  const u32 first = blockIdx.x * p.frags + min(blockIdx.x, p.longer_blocks);
  const u32 frags = p.frags + (blockIdx.x < p.longer_blocks);
  const Gemv gemv(p.values + u64(first) * (16 * ROW_BYTES), frags);
  if (BITS == 8 && threadIdx.x < 4 * frags)
    cp_async_16(address(shared->channel_scales + 4 * threadIdx.x), p.channel_scales + 16 * first + 4 * threadIdx.x);
  gemv.start();
  if (p.bias && threadIdx.x < frags) prefetch(p.bias + 16 * (first + threadIdx.x));
  if (threadIdx.x < TOKENS) shared->largest[threadIdx.x] = 0;
  __syncthreads();
  pdl_wait_and_launch_dependents();
  load_inputs(p);
  __syncthreads();
  gemv.multiply();
  cp_async_wait_all();
  __syncthreads();
#pragma unroll 1
  for (u32 i = threadIdx.x; i < TOKENS * 16 * frags; i += 32 * WARPS) {
    const u32 token = i / 16 % TOKENS, channel = i / (16 * TOKENS) * 16 + i % 16, column = 16 * first + channel;
    if (token >= p.tokens) continue;
    const float sum = gemv.sum(token, channel), bias = p.bias ? widen<BF16>(p.bias[column]) : 0.0f;
    const float y =
        BITS == 8 ? fmaf(sum * shared->channel_scales[channel], shared->row_scales[token], bias) : sum + bias;
    p.out[token * p.n + column] = narrow_pair<BF16>(y, 0);
  }
}
