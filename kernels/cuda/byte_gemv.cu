// A linear layer with INT8 weights [N, K], for a few tokens. It quantizes its input too, unless a norm has.
//
// Each thread block has some fragments of 16 weight rows, whose steps of 128 along K its warps share out evenly. A
// thread copies the very bytes that it will multiply, so it waits for no other. It starts before the last kernel
// has ended.
//
// `build` in byte_gemv.py defines the macros. TOKENS is the most tokens, and MAX_FRAGS a block's most fragments.

#include "common/ptx.cuh"
#include "common/pdl.cuh"
#include "common/rounding.cuh"
#include "common/mma.cuh"

struct Params {
  const char* x;
  const float* row_scales;  // null: x has 16 bits, and each row gets its own
  const char* values;
  const float* channel_scales;
  const unsigned short* bias;  // may be null
  unsigned short* out;
  int tokens, frags, scale_stride;
};

constexpr u32 STEPS = (K + 127) / 128;

struct alignas(128) Shared {
  uint4 stages[WARPS][STAGES][4][32];
  char inputs[TOKENS * 128 * STEPS];
  int sums[TOKENS][16 * MAX_FRAGS];
  float channel_scales[16 * MAX_FRAGS];
  float row_scales[16];
  u32 largest[16];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);
extern __shared__ Shared shared[];

#include "common/input_rows.cuh"

// One warp's steps, numbered through the block's fragments. Lane 4 g + t has 32 bytes of rows g and g + 8. They are
// not the columns that the MMA takes them for, but the tokens' bytes are permuted alike.
struct Gemv {
  const u32 warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const char* values;
  u32 begin, end;

  INLINE Gemv(const char* block_values, u32 frags)
      : values(block_values + lane / 4 * K + lane % 4 * 16), begin(warp * frags * STEPS / WARPS),
        end((warp + 1) * frags * STEPS / WARPS) {}

  INLINE uint4& piece(u32 step, int i) const { return shared->stages[warp][step % STAGES][i][lane]; }

  // Past the row's end a stage keeps stale bytes, which meet zeros.
  INLINE void fetch(u32 step) const {
    const u32 column = step % STEPS * 128;
    const char* const from = values + step / STEPS * (16 * K) + column;
#pragma unroll
    for (int i = 0; i < 4; ++i)
      if (step < end && (K % 128 == 0 || column + i / 2 * 64 + lane % 4 * 16 < K))
        cp_async_16(address(&piece(step, i)), from + i % 2 * (8 * K) + i / 2 * 64);
    cp_async_commit();
  }

  INLINE void multiply() const {
    const char* const inputs = shared->inputs + lane / 4 % TOKENS * 128 * STEPS + lane % 4 * 16;
    int sums[4] = {};
#pragma unroll 1
    for (u32 step = begin; step < end; ++step) {
      cp_async_wait<STAGES - 1>();
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        const uint4 upper = piece(step, 2 * h), lower = piece(step, 2 * h + 1);
        const uint4 x = *reinterpret_cast<const uint4*>(inputs + step % STEPS * 128 + 64 * h);
        const u32 a[8] = {upper.x, lower.x, upper.y, lower.y, upper.z, lower.z, upper.w, lower.w};
        const u32 b[4] = {x.x, x.y, x.z, x.w};
        mma(sums, a, b), mma(sums, a + 4, b + 2);
      }
      fetch(step + STAGES);
      if (step % STEPS == STEPS - 1 || step + 1 == end)
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          if (const u32 token = lane % 4 * 2 + i % 2; token < TOKENS)
            atomicAdd(&shared->sums[token][step / STEPS * 16 + i / 2 * 8 + lane / 4], sums[i]);
          sums[i] = 0;
        }
    }
  }
};

INLINE void copy_inputs(const Params& p) {
  for (u32 i = threadIdx.x; i < p.tokens * 8 * STEPS; i += 32 * WARPS) {
    const u32 token = i / (8 * STEPS), column = i % (8 * STEPS) * 16;
    const uint4* const from = reinterpret_cast<const uint4*>(p.x + token * K + column);
    reinterpret_cast<uint4*>(shared->inputs)[i] = column < K ? __ldcg(from) : uint4{};
  }
  if (threadIdx.x < p.tokens) shared->row_scales[threadIdx.x] = __ldcg(p.row_scales + threadIdx.x * p.scale_stride);
}

INLINE void quantize_inputs(const Params& p) {
  InputRows<TOKENS> rows(p.x, 32 * WARPS);
  if (rows.row >= p.tokens) rows.skip();
  rows.measure();
  const float scale = rows.dynamic_scale();
  rows.quantize(shared->inputs, scale);
  if (rows.first == 0) shared->row_scales[rows.row] = scale;
}

extern "C" __global__ __launch_bounds__(32 * WARPS, 2) void byte_gemv(const __grid_constant__ Params p) {
  const u32 first = blockIdx.x * p.frags / gridDim.x, frags = (blockIdx.x + 1) * p.frags / gridDim.x - first;
  const Gemv gemv(p.values + u64(first) * (16 * K), frags);
  if (threadIdx.x < 4 * frags)
    cp_async_16(address(shared->channel_scales + 4 * threadIdx.x), p.channel_scales + 16 * first + 4 * threadIdx.x);
#pragma unroll
  for (int i = 0; i < STAGES; ++i) gemv.fetch(gemv.begin + i);
  if (p.bias && threadIdx.x < frags) prefetch(p.bias + 16 * (first + threadIdx.x));
  for (u32 i = threadIdx.x; i < TOKENS * 16 * MAX_FRAGS; i += 32 * WARPS) reinterpret_cast<int*>(shared->sums)[i] = 0;
  if (threadIdx.x < TOKENS) shared->largest[threadIdx.x] = 0;
  __syncthreads();
  pdl_wait_and_launch_dependents();
  if (p.row_scales) copy_inputs(p);
  else quantize_inputs(p);
  __syncthreads();
  gemv.multiply();
  cp_async_wait_all();
  __syncthreads();
  for (u32 i = threadIdx.x; i < p.tokens * 16 * frags; i += 32 * WARPS) {
    const u32 token = i / (16 * frags), channel = i % (16 * frags), column = 16 * first + channel;
    const float scaled = float(shared->sums[token][channel]) * shared->channel_scales[channel];
    const float y = fmaf(scaled, shared->row_scales[token], p.bias ? widen<BF16>(p.bias[column]) : 0.0f);
    p.out[token * 16 * p.frags + column] = narrow_pair<BF16>(y, 0);
  }
}
