// A MoE layer of a few tokens in two launches, with no sort: every thread block makes its token's choices itself.
//
// The gate/up kernel gives each (token, choice) slot some thread blocks, which quantize the token and end in SwiGLU.
// The down kernel gives each token some, which quantize its intermediates, multiply all its experts and add their
// terms. Blocks move through the weights in step, so an expert that two tokens chose comes from memory once.
//
// direct.py defines GATED (which of the two), FP8, BF16, GROUP, COLUMNS, SLABS (the weight's rows over 16), TOP_K,
// DEPTH (cells that a warp fetches ahead) and choice.cuh's macros.

#include "ptx.cuh"
#include "unpack.cuh"
#include "rounding.cuh"
#include "choice.cuh"
#include "direct_cells.cuh"
#include "direct_rows.cuh"

// One warp's job. Lane j gets choice j, with its expert's local number or -1.
INLINE Choice local_choice(const Problem& p, int token) {
  const int slot = token * TOP_K + min(threadIdx.x % 32, TOP_K - 1);
  const Choice choice =
      p.logits ? choose(p, token) : Choice{__ldcg(p.ids + slot * p.id_stride), __ldcg(p.weights + slot)};
  return {local_expert(p, choice.id), choice.weight};
}

#if GATED

extern "C" __global__ __launch_bounds__(512, 2) void direct(const __grid_constant__ Problem p) {
  const Share share(p);
  const u32 token = share.owner / TOP_K, readers = max(blockDim.x - 32, 32u);  // the last warp chooses meanwhile
  const Rows rows(p.x + i64(token) * p.x_stride, readers);
  Cells cells(p, share);
  if (threadIdx.x == 0) shared->largest[0] = 0;
  __syncthreads();
  await_predecessor();
  if (threadIdx.x >= blockDim.x - 32) shared->experts[threadIdx.x % 32] = local_choice(p, token).id;
  if (threadIdx.x < readers) {
    if (!p.row_scales) rows.measure();
    const float scale = p.row_scales ? __ldcg(p.row_scales + token * p.scale_stride) : rows.dynamic_scale();
    if (p.is_quantized) rows.copy(share.inputs());
    else rows.quantize(share.inputs(), scale);
    if (threadIdx.x == 0) shared->factors[0] = scale;
  }
  __syncthreads();
  const int expert = shared->experts[share.owner % TOP_K];
  if (expert < 0) return;
  cells.start(expert);
  cells.multiply();
  __syncthreads();
  for (u32 i = threadIdx.x; i < 8 * share.slabs; i += blockDim.x) {
    const float scale = shared->factors[0];
    const float y = gated_silu(share.product(i / 8, i % 8, scale), share.product(i / 8, 8 + i % 8, scale));
    p.out[i64(share.owner) * p.out_stride + 8 * share.first + i] = narrow_pair<BF16>(y, 0);
  }
}

#else

extern "C" __global__ __launch_bounds__(512, 2) void direct(const __grid_constant__ Problem p) {
  const Share share(p);
  Rows rows(p.x + i64(share.owner) * p.x_stride, blockDim.x);
  Cells cells(p, share);
  if (threadIdx.x < 32) {
    const Choice choice = local_choice(p, share.owner);
    shared->experts[threadIdx.x] = choice.id, shared->factors[threadIdx.x] = choice.weight;
    shared->largest[threadIdx.x] = 0;
  }
  __syncthreads();
  const int expert = shared->experts[share.choice];
  cells.start(expert);
  if (expert < 0) rows.skip();
  float scale = p.row_scales ? p.row_scales[max(expert, 0) * p.scale_stride] : 0;
  release_successor();
  if (!p.row_scales) rows.measure(), scale = rows.dynamic_scale();
  rows.quantize(share.inputs(), scale);
  __syncthreads();
  cells.multiply();
  __syncthreads();
  // Each product becomes its rounded term, in the place of its channel's scale.
  float* const terms = share.channel_scales();
  for (u32 i = share.thread; i < 16 * share.slabs; i += blockDim.x / ROWS) {
    const u32 unit = i / 16 * ROWS + share.choice;
    const float term = share.product(unit, i % 16, scale * shared->factors[share.choice]);
    terms[16 * unit + i % 16] = expert < 0 ? 0 : widen<BF16>(narrow_pair<BF16>(term, 0));
  }
  __syncthreads();
  for (u32 i = threadIdx.x; i < 16 * share.slabs; i += blockDim.x) {
    float total = 0;
#pragma unroll
    for (int j = 0; j < ROWS; ++j) total += terms[16 * (i / 16 * ROWS + j) + i % 16];
    p.out[i64(share.owner) * p.out_stride + 16 * share.first + i] = narrow_pair<BF16>(total, 0);
  }
}

#endif
