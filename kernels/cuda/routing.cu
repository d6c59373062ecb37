// Top-k and the sort of (token, choice) slots by expert. `SortedTokens` describes what they write.
//
// routing.py defines FUSED_SLOTS and top_k.cuh's macros.

#include "common/ptx.cuh"
#include "common/pdl.cuh"
#include "common/top_k.cuh"

struct Params {
  const char* logits;   // null: `ids` and `weights` are given
  const bool* padding;  // rows that get no expert; may be null
  int* ids;             // the low word of each, if they are 64 bits wide
  float* weights;
  const int* expert_map;  // may be null
  const float* down_input_scales;  // may be null
  int4* tiles;
  int* positions;
  int* sources;
  float* row_weights;
  unsigned short* block_counts;  // null: `count` has not run
  const char *choice_bias, *expert_scales;
  int tokens, top_k, router_experts, logit_stride, renormalize, id_stride, map_size, experts, tile_m;
  int down_scale_stride;
  int follows_own;  // the last kernel is one of these
};

// The first of these kernels waits for all before it, so one that reads only those results may start beside them all.
INLINE void wait_for_last(const Params& p) {
  if (p.follows_own) pdl_launch_dependents();
  pdl_wait_and_launch_dependents();
}

INLINE void store_choices(const Params& p, int token, int* ids, float* weights) {
  const int lane = threadIdx.x % 32;
  const Choice choice = choose(p, token);
  if (lane < p.top_k) ids[token * p.top_k + lane] = choice.id, weights[token * p.top_k + lane] = choice.weight;
}

extern "C" __global__ void top_k(const __grid_constant__ Params p) {
  pdl_wait_and_launch_dependents();
  const int token = blockIdx.x * (blockDim.x / 32) + warp_number();
  if (token < p.tokens) store_choices(p, token, p.ids, p.weights);
}

// For a large batch: how many of each thread block's slots go to each expert. It has the sort's grid.
extern "C" __global__ __launch_bounds__(1024) void count(const __grid_constant__ Params p) {
  __shared__ int counts[1024];
  const int thread = threadIdx.x, slot = blockIdx.x * blockDim.x + thread;
  counts[thread] = 0;
  __syncthreads();
  wait_for_last(p);
  if (slot < p.tokens * p.top_k)
    if (const int expert = local_expert(p, __ldcg(p.ids + slot * p.id_stride)); expert >= 0)
      atomicAdd(&counts[expert], 1);
  __syncthreads();
  if (thread < p.experts) p.block_counts[blockIdx.x * p.experts + thread] = counts[thread];
}

// These two add the other thread blocks' slots to their experts' counts: of earlier blocks, and of later ones.
INLINE void add_block_counts(const Params& p, int* earlier, int* later) {
  const u32 expert = threadIdx.x % p.experts, first = threadIdx.x / p.experts, stride = blockDim.x / p.experts;
  if (first >= stride) return;
  int before = 0, after = 0;
#pragma unroll 8
  for (u32 block = first; block < gridDim.x; block += stride) {
    const int slots = __ldcg(p.block_counts + block * p.experts + expert);
    before += block < blockIdx.x ? slots : 0, after += block > blockIdx.x ? slots : 0;
  }
  atomicAdd(earlier + expert, before), atomicAdd(later + expert, after);
}

INLINE void count_other_blocks(const Params& p, int* earlier, int* later) {
#pragma unroll 1
  for (int first = 0; first < gridDim.x; first += 8) {
    int ids[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int slot = (first + i) * blockDim.x + threadIdx.x;
      ids[i] = slot < p.tokens * p.top_k && first + i != blockIdx.x ? __ldcg(p.ids + slot * p.id_stride) : -1;
    }
#pragma unroll
    for (int i = 0; i < 8; ++i)
      if (const int e = local_expert(p, ids[i]); e >= 0) atomicAdd((first + i < blockIdx.x ? earlier : later) + e, 1);
  }
}

// The sum of `value` over the block's earlier threads.
INLINE u32 sum_before(u32 value) {
  __shared__ u32 warp_totals[32];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  u32 sum = value;
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const u32 other = __shfl_up_sync(~0u, sum, distance);
    if (lane >= distance) sum += other;
  }
  if (lane == 31) warp_totals[warp] = sum;
  __syncthreads();
  return sum - value + __reduce_add_sync(~0u, lane < warp ? warp_totals[lane] : 0);
}

// Every thread block has the counts of all the slots and places its own, one a thread, so none waits for another.
// There is a thread for each expert. Given logits, a single block does the top-k first.
extern "C" __global__ __launch_bounds__(1024) void sort(const __grid_constant__ Params p) {
  __shared__ int counts[3][1024];  // in earlier blocks, this one and later ones
  __shared__ u32 tiles_of_width[32];  // in units of 16 rows; the widest are listed first
  __shared__ int chosen_ids[FUSED_SLOTS];
  __shared__ float chosen_weights[FUSED_SLOTS];
  const int thread = threadIdx.x, slots = p.tokens * p.top_k, slot = blockIdx.x * blockDim.x + thread;
  counts[0][thread] = counts[1][thread] = counts[2][thread] = tiles_of_width[thread % 32] = 0;
  wait_for_last(p);
  if (p.logits)
    for (int token = warp_number(); token < p.tokens; token += blockDim.x / 32)
      store_choices(p, token, chosen_ids, chosen_weights);
  __syncthreads();

  int expert = -1, rank = 0;
  float weight = 0;
  if (slot < slots) {
    weight = p.logits ? chosen_weights[slot] : __ldcg(p.weights + slot);
    expert = local_expert(p, p.logits ? chosen_ids[slot] : __ldcg(p.ids + slot * p.id_stride));
  }
  if (p.block_counts) add_block_counts(p, counts[0], counts[2]);
  else if (gridDim.x > 1) count_other_blocks(p, counts[0], counts[2]);
  if (expert >= 0) {
    rank = atomicAdd(&counts[1][expert], 1);
    if (p.down_input_scales) weight *= p.down_input_scales[expert * p.down_scale_stride];
  }
  __syncthreads();

  const u32 rows = counts[0][thread] + counts[1][thread] + counts[2][thread];
  const u32 tiles = (rows + p.tile_m - 1) / p.tile_m, units = (rows + 15) / 16;
  const bool lists = blockIdx.x == 0 && tiles;
  const u32 each = lists ? units / tiles : 0, wider = units - each * tiles, widest = each + (wider > 0);
  u32 first_tile = lists ? atomicAdd(&tiles_of_width[widest], tiles) : 0;
  const u32 first_row = sum_before(rows);
  counts[0][thread] += first_row;
  if (lists) {
#pragma unroll 1
    for (int width = p.tile_m / 16; width > widest; --width) first_tile += tiles_of_width[width];
#pragma unroll 1
    for (u32 i = 0; i < tiles; ++i) {
      const u32 start = 16 * (i * each + min(i, wider));
      p.tiles[1 + first_tile + i] =
          make_int4(thread, first_row + start, min(16 * (each + (i < wider)), rows - start), 0);
    }
  }
  if (slot == blockDim.x - 1) p.tiles->y = first_row + rows, p.tiles->z = p.tiles->w = 0;
  if (slot < 32) p.tiles->x = __reduce_add_sync(~0u, tiles_of_width[slot]);
  __syncthreads();

  const int position = expert < 0 ? -1 : counts[0][expert] + rank;
  if (slot < slots) p.positions[slot] = position;
  if (position >= 0) p.sources[position] = slot / p.top_k, p.row_weights[position] = weight;
}
