// Top-k and the sort of (token, choice) slots by expert. routing.py describes what they write.
//
// route.py defines LOGIT_BYTES, BF16, PER_LANE (the router's experts over 32) and FUSED_SLOTS.

#include "ptx.cuh"

struct Router {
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
  int tokens, top_k, choices, logit_stride, renormalize, id_stride, mapped, experts, tile_rows;
  int down_scale_stride;
  int after_top_k;
};

INLINE float load_logit(const char* row, int expert) {
  if constexpr (LOGIT_BYTES == 4) return __ldcg(reinterpret_cast<const float*>(row) + expert);
  return widen<BF16>(__ldcg(reinterpret_cast<const unsigned short*>(row) + expert));
}

constexpr bool NARROW = LOGIT_BYTES == 2;  // then a key has ten spare bits, for the id

// Floats as unsigned integers in the same order, and back.
INLINE u32 to_key(float x) { return __float_as_uint(x) ^ (__float_as_int(x) >> 31 | 0x80000000); }
INLINE float from_key(u32 key) {
  return __uint_as_float((key ^ (int(~key) >> 31 | 0x80000000)) & (NARROW ? ~1023 : ~0));
}

// One warp's job: softmax over a token's logits, then the largest, ties going to the lowest id.
INLINE void choose(const Router& r, int token, int* ids, float* weights) {
  const int lane = threadIdx.x % 32;
  const bool skipped = r.padding && __ldcg(reinterpret_cast<const char*>(r.padding) + token);
  const char* row = r.logits + i64(token) * r.logit_stride * LOGIT_BYTES;
  float logits[PER_LANE];
  u32 keys[PER_LANE];
#pragma unroll
  for (int i = 0; i < PER_LANE; ++i) logits[i] = load_logit(row, min(32 * i + lane, r.choices - 1)) + 0.0f;  // no -0
#pragma unroll
  for (int i = 0; i < PER_LANE; ++i) {
    const u32 id = 32 * i + lane, key = to_key(logits[i]);
    keys[i] = id >= r.choices ? 0 : NARROW ? key & ~1023 | 1023 - id : key;
  }
  u32 my_key = 0, my_id = 0;  // lane j keeps choice j
#pragma unroll 1
  for (int j = 0; j < r.top_k; ++j) {
    u32 best = keys[0], id = lane;
#pragma unroll
    for (int i = 1; i < PER_LANE; ++i)
      if (keys[i] > best) best = keys[i], id = 32 * i + lane;
    const u32 key = __reduce_max_sync(~0u, best);
    const u32 winner = NARROW ? 1023 - key % 1024 : __reduce_min_sync(~0u, best == key ? id : ~0u);
    if (lane == j) my_key = key, my_id = winner;
#pragma unroll
    for (int i = 0; i < PER_LANE; ++i)
      if (NARROW ? keys[i] == key : 32 * i + lane == winner) keys[i] = 0;
  }
  const float largest = from_key(__shfl_sync(~0u, my_key, 0));
  const float mine = lane < r.top_k ? expf(from_key(my_key) - largest) : 0;
  float total = r.renormalize ? mine : 0;
  if (!r.renormalize)
#pragma unroll
    for (int i = 0; i < PER_LANE; ++i) total += 32 * i + lane < r.choices ? expf(logits[i] - largest) : 0;
#pragma unroll
  for (int distance = 16; distance; distance /= 2) total += __shfl_xor_sync(~0u, total, distance);
  if (lane < r.top_k) {
    ids[token * r.top_k + lane] = skipped ? -1 : int(my_id);
    weights[token * r.top_k + lane] = mine / total;
  }
}

extern "C" __global__ void top_k(const __grid_constant__ Router r) {
  release_successor();
  const int token = (blockIdx.x * blockDim.x + threadIdx.x) / 32;
  if (token < r.tokens) choose(r, token, r.ids, r.weights);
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

// Every thread block counts all the slots and places its own, one a thread, so none waits for another. There is
// a thread for each expert. Given logits, a single block makes the choices first.
extern "C" __global__ __launch_bounds__(1024) void sort(const __grid_constant__ Router r) {
  __shared__ int counts[3][1024];  // in earlier blocks, this one and later ones
  __shared__ u32 tiles_of_width[32];  // in units of 16 rows; the widest are listed first
  __shared__ int chosen_ids[FUSED_SLOTS];
  __shared__ float chosen_weights[FUSED_SLOTS];
  const int thread = threadIdx.x, slots = r.tokens * r.top_k, slot = blockIdx.x * blockDim.x + thread;
  counts[0][thread] = counts[1][thread] = counts[2][thread] = tiles_of_width[thread % 32] = 0;
  // top_k has waited for all before it, so a kernel that reads only their results may start beside us both.
  if (r.after_top_k) asm volatile("griddepcontrol.launch_dependents;");
  release_successor();
  if (r.logits)
    for (int token = thread / 32; token < r.tokens; token += blockDim.x / 32)
      choose(r, token, chosen_ids, chosen_weights);
  __syncthreads();

  const auto local = [&](int id) {
    if (r.expert_map) id = u32(id) < r.mapped ? r.expert_map[id] : -1;
    return u32(id) < r.experts ? id : -1;
  };
  int expert = -1, rank = 0;
  float weight = 0;
  if (slot < slots) {
    weight = r.logits ? chosen_weights[slot] : __ldcg(r.weights + slot);
    expert = local(r.logits ? chosen_ids[slot] : __ldcg(r.ids + slot * r.id_stride));
  }
#pragma unroll 1
  for (int first = 0; gridDim.x > 1 && first < gridDim.x; first += 8) {
    int ids[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int other = (first + i) * blockDim.x + thread;
      ids[i] = other < slots && other != slot ? __ldcg(r.ids + other * r.id_stride) : -1;
    }
#pragma unroll
    for (int i = 0; i < 8; ++i)
      if (const int e = local(ids[i]); e >= 0) atomicAdd(&counts[first + i < blockIdx.x ? 0 : 2][e], 1);
  }
  if (expert >= 0) {
    rank = atomicAdd(&counts[1][expert], 1);
    if (r.down_input_scales) weight *= r.down_input_scales[expert * r.down_scale_stride];
  }
  __syncthreads();

  const u32 rows = counts[0][thread] + counts[1][thread] + counts[2][thread];
  const u32 tiles = (rows + r.tile_rows - 1) / r.tile_rows, units = (rows + 15) / 16;
  const bool lists = blockIdx.x == 0 && tiles;
  const u32 each = lists ? units / tiles : 0, wider = units - each * tiles, widest = each + (wider > 0);
  u32 first_tile = lists ? atomicAdd(&tiles_of_width[widest], tiles) : 0;
  const u32 first_row = sum_before(rows);
  counts[0][thread] += first_row;
  if (lists) {
#pragma unroll 1
    for (int width = r.tile_rows / 16; width > widest; --width) first_tile += tiles_of_width[width];
#pragma unroll 1
    for (u32 i = 0; i < tiles; ++i) {
      const u32 start = 16 * (i * each + min(i, wider));
      r.tiles[1 + first_tile + i] =
          make_int4(thread, first_row + start, min(16 * (each + (i < wider)), rows - start), 0);
    }
  }
  if (slot < 32) r.tiles->x = __reduce_add_sync(~0u, tiles_of_width[slot]);
  __syncthreads();

  const int position = expert < 0 ? -1 : counts[0][expert] + rank;
  if (slot < slots) r.positions[slot] = position;
  if (position >= 0) r.sources[position] = slot / r.top_k, r.row_weights[position] = weight;
}
