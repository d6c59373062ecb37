// A MoE layer of a few tokens in two launches, with no sort: every thread block does its token's top-k itself.
//
// The gate/up kernel gives each (token, choice) slot some thread blocks, which quantize, multiply and activate.
// The down kernel gives each token some, which quantize its intermediates, multiply all its experts and add their
// terms. Blocks move through the weights in step, so an expert that two tokens chose comes from memory once.
//
// `build` in moe_decode.py defines the macros. ACTIVATES says which of the two this is, FRAGS_N is the weight's N over
// 16, and STAGES the warp tiles that a warp fetches ahead. Unless SHARED_BITS is 0, a shared expert runs along.

#include "common/ptx.cuh"
#include "common/pdl.cuh"
#include "common/dequantize.cuh"
#include "common/activation.cuh"
#include "common/rounding.cuh"
#include "common/mma.cuh"
#include "common/top_k.cuh"
#include "moe_decode_tile.cuh"
#include "moe_decode_gemv.cuh"
#include "common/input_rows.cuh"

#if SHARED_BITS
#include "moe_decode_shared.cuh"
#define IF_SHARED(statement) statement
#else
#define IF_SHARED(statement)
#endif

// One warp's job. Lane j gets choice j, with its expert's local number or -1.
INLINE Choice local_choice(const Params& p, int token) {
  const int slot = token * TOP_K + min(threadIdx.x % 32, TOP_K - 1);
  const Choice choice =
      p.logits ? choose(p, token) : Choice{__ldcg(p.ids + slot * p.id_stride), __ldcg(p.weights + slot)};
  return {local_expert(p, choice.id), choice.weight};
}

#if ACTIVATES

constexpr u32 READERS = THREADS - 32;  // the last warp chooses meanwhile

// For a token that has 8 bits already.
INLINE void copy_input(const char* x) {
#pragma unroll 1
  for (u32 i = threadIdx.x; i < 8 * STEPS; i += READERS)
    cp_async_16_if(true, address(shared->inputs) + 16 * i, x, i < K / 16 ? i : 0, i < K / 16 ? 16 : 0);
}

extern "C" __global__ __launch_bounds__(THREADS, 2) void moe_decode(const __grid_constant__ Params p) {
  const Partition part(p);
  const u32 token = part.out_row / TOP_K;
  const char* const x = p.x + i64(token) * p.x_stride;
  InputRows<1, READERS> rows(x);
  Gemv gemv(p, part);
  IF_SHARED(SharedExpert shared_expert(p, part));
  IF_SHARED(shared_expert.start());
  if (threadIdx.x == 0) shared->largest[0] = 0;
  part.clear_sums();
  __syncthreads();
  pdl_wait();
  float scale = p.row_scales ? __ldcg(p.row_scales + token * p.scale_stride) : 0;
  if (warp_number() == READERS / 32) {
    shared->experts[threadIdx.x % 32] = local_choice(p, token).id;
  } else {
    IF_SHARED(shared_expert.request_inputs(READERS));
    if (p.is_quantized) copy_input(x), cp_async_wait_all();
    else rows.request();
    if (!p.row_scales) rows.measure();
  }
  IF_SHARED(shared_expert.await_inputs());
  __syncthreads();
  const int expert = shared->experts[part.out_row % TOP_K];
  if (!SHARED_BITS && expert < 0) return;
  gemv.start(expert);
  if (!p.row_scales) scale = rows.dynamic_scale();
  if (!p.is_quantized) rows.quantize(shared->inputs, scale);
  share_inputs();
  IF_SHARED(shared_expert.multiply());
  gemv.multiply();
  __syncthreads();
  IF_SHARED(shared_expert.activate());
  IF_SHARED(if (expert < 0) return);
#pragma unroll 1
  for (u32 i = threadIdx.x; i < OUTPUTS * part.frags; i += THREADS) {
    const unsigned short* const bias = part.biases(expert) + i;
    const float x = part.scaled_sum(i / OUTPUTS, i % OUTPUTS, scale, bias);
    const float y = GATED ? activate(x, part.scaled_sum(i / 8, 8 + i % 8, scale, bias + 8 * FRAGS_N)) : activate(x);
    p.out[i64(part.out_row) * p.out_stride + OUTPUTS * part.first + i] = narrow_pair<BF16>(y, 0);
  }
}

#else

extern "C" __global__ __launch_bounds__(THREADS, 2) void moe_decode(const __grid_constant__ Params p) {
  const Partition part(p);
  InputRows<CHOICES, THREADS> rows(p.x + i64(part.out_row) * p.x_stride);
  Gemv gemv(p, part);
  IF_SHARED(SharedExpert shared_expert(p, part));
  if (warp_number() == 0) {
    const Choice choice = local_choice(p, part.out_row);
    shared->experts[threadIdx.x] = choice.id;
    shared->factors[threadIdx.x] = BIASED && choice.id < 0 ? 0 : choice.weight;
    shared->largest[threadIdx.x] = 0;
  }
  part.clear_sums();
  IF_SHARED(shared_expert.multiply_gate());
  __syncthreads();
  const int expert = shared->experts[part.choice];
  gemv.start(expert);
  IF_SHARED(shared_expert.start());
  IF_SHARED(shared_expert.finish_gate());
  if (expert < 0) rows.skip();
  float scale = p.row_scales ? p.row_scales[max(expert, 0) * p.scale_stride] : 0;
  pdl_wait_and_launch_dependents();
  rows.request();
  IF_SHARED(shared_expert.request_inputs(THREADS));
  if (!p.row_scales) {
    rows.measure();
    __syncthreads();
    scale = rows.dynamic_scale();
  }
  rows.quantize(shared->inputs, scale);
  IF_SHARED(shared_expert.await_inputs());
  share_inputs();
  IF_SHARED(shared_expert.multiply());
  gemv.multiply();
  __syncthreads();
  // Each sum becomes its rounded term, in the place of its channel's scale. A biased one is weighted afterwards.
  float* const terms = part.channel_scales();
#pragma unroll 1
  for (u32 i = part.thread; i < 16 * part.frags; i += THREADS / CHOICES) {
    const u32 unit = i / 16 * CHOICES + part.choice;
    const float factor = BIASED ? scale : scale * shared->factors[part.choice];
    const float term = part.scaled_sum(unit, i % 16, factor, part.biases(max(expert, 0)) + i);
    terms[16 * unit + i % 16] = expert < 0 ? 0 : widen<BF16>(narrow_pair<BF16>(term, 0));
  }
  __syncthreads();
#pragma unroll 1
  for (u32 i = threadIdx.x; i < 16 * part.frags; i += THREADS) {
    float total = 0;
#pragma unroll
    for (int j = 0; j < CHOICES; ++j) {
      const float term = terms[16 * (i / 16 * CHOICES + j) + i % 16];
      total = BIASED ? fmaf(term, shared->factors[j], total) : total + term;
    }
    IF_SHARED(total = shared_expert.added_to(total, i));
    p.out[i64(part.out_row) * p.out_stride + 16 * part.first + i] = narrow_pair<BF16>(total, 0);
  }
}

#endif
