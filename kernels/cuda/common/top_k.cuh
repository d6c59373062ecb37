// A router's top-k, as `reference.top_k` has it. `RouterKind` in macros.py defines the macros; PER_LANE is the router's
// experts over 32, and lane l holds experts l, 32 + l and so on.

template <int BYTES, bool IS_BF16>
INLINE float load_float(const char* row, int expert) {
  if constexpr (BYTES == 4) return __ldcg(reinterpret_cast<const float*>(row) + expert);
  return widen<IS_BF16>(__ldcg(reinterpret_cast<const unsigned short*>(row) + expert));
}

INLINE float load_logit(const char* row, int expert) { return load_float<LOGIT_BYTES, LOGIT_BF16>(row, expert); }

// This lane's expert number i. Past the router's last, it is that one again.
template <class Router>
INLINE int expert_of(const Router& r, int i) {
  const int id = 32 * i + threadIdx.x % 32;
  return i + 1 < PER_LANE ? id : min(id, r.router_experts - 1);
}

constexpr bool NARROW = PLAIN && LOGIT_BYTES == 2;  // then a key has ten spare bits, for the id

// Floats as unsigned integers in the same order, and back.
INLINE u32 to_key(float x) { return __float_as_uint(x) ^ (__float_as_int(x) >> 31 | 0x80000000); }
INLINE float from_key(u32 key) {
  return __uint_as_float((key ^ (int(~key) >> 31 | 0x80000000)) & (NARROW ? ~1023 : ~0));
}

struct Choice {
  int id;
  float weight;
};

// A choice whose weight is `share / total`.
struct Share {
  u32 id;
  float share, total;
};

struct Ranked {
  u32 key, id;
};

// Lane j gets the j-th largest of the warp's keys, ties going to the lowest id. A key of 0 is none.
INLINE Ranked take_largest(u32 (&keys)[PER_LANE], int count) {
  const int lane = threadIdx.x % 32;
  u32 my_key = 0, my_id = 0;
#pragma unroll 1
  for (int j = 0; j < count; ++j) {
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
  return {my_key, my_id};
}

INLINE float warp_sum(float x) {
#pragma unroll
  for (int distance = 16; distance; distance /= 2) x += __shfl_xor_sync(~0u, x, distance);
  return x;
}

#if PLAIN

// Softmax keeps the order, so the logits choose, and only the chosen need an exponential.
template <class Router>
INLINE Share choose_from(const Router& r, const char* row, const float (&logits)[PER_LANE]) {
  const int lane = threadIdx.x % 32;
  u32 keys[PER_LANE];
#pragma unroll
  for (int i = 0; i < PER_LANE; ++i) {
    const u32 id = 32 * i + lane, key = to_key(logits[i]);
    keys[i] = id >= r.router_experts ? 0 : NARROW ? key & ~1023 | 1023 - id : key;
  }
  const Ranked chosen = take_largest(keys, r.top_k);
  const float largest = from_key(__shfl_sync(~0u, chosen.key, 0));
  const float mine = lane < r.top_k ? expf(from_key(chosen.key) - largest) : 0;
  float total = r.renormalize ? mine : 0;
  if (!r.renormalize)
#pragma unroll
    for (int i = 0; i < PER_LANE; ++i) total += 32 * i + lane < r.router_experts ? expf(logits[i] - largest) : 0;
  return {chosen.id, mine, warp_sum(total)};
}

#else
#include "common/top_k_scored.cuh"
#endif

// One warp's job. Lane j gets the token's choice j.
template <class Router>
INLINE Choice choose(const Router& r, int token) {
  const bool skipped = r.padding && __ldcg(reinterpret_cast<const char*>(r.padding) + token);
  const char* row = r.logits + i64(token) * r.logit_stride * LOGIT_BYTES;
  float logits[PER_LANE];
#pragma unroll
  for (int i = 0; i < PER_LANE; ++i) logits[i] = load_logit(row, expert_of(r, i)) + 0.0f;  // no -0
  const Share chosen = choose_from(r, row, logits);
  float weight = chosen.share / chosen.total;
  if constexpr (EXPERT_SCALE_BYTES > 0)
    weight *= load_float<EXPERT_SCALE_BYTES, EXPERT_SCALE_BF16>(r.expert_scales, chosen.id);
  return {skipped ? -1 : int(chosen.id), weight};
}

// An expert's number on this rank, or -1.
template <class Router>
INLINE int local_expert(const Router& r, int id) {
  if (r.expert_map) id = u32(id) < r.map_size ? r.expert_map[id] : -1;
  return u32(id) < r.experts ? id : -1;
}
