// Softmax top-k. macros.py defines LOGIT_BYTES, LOGIT_BF16 and PER_LANE (the router's experts over 32).

INLINE float load_logit(const char* row, int expert) {
  if constexpr (LOGIT_BYTES == 4) return __ldcg(reinterpret_cast<const float*>(row) + expert);
  return widen<LOGIT_BF16>(__ldcg(reinterpret_cast<const unsigned short*>(row) + expert));
}

constexpr bool NARROW = LOGIT_BYTES == 2;  // then a key has ten spare bits, for the id

// Floats as unsigned integers in the same order, and back.
INLINE u32 to_key(float x) { return __float_as_uint(x) ^ (__float_as_int(x) >> 31 | 0x80000000); }
INLINE float from_key(u32 key) {
  return __uint_as_float((key ^ (int(~key) >> 31 | 0x80000000)) & (NARROW ? ~1023 : ~0));
}

struct Choice {
  int id;
  float weight;
};

// One warp's job: softmax over a token's logits, then the largest, ties going to the lowest id. Lane j gets choice j.
template <class Router>
INLINE Choice softmax_top_k(const Router& r, int token) {
  const int lane = threadIdx.x % 32;
  const bool skipped = r.padding && __ldcg(reinterpret_cast<const char*>(r.padding) + token);
  const char* row = r.logits + i64(token) * r.logit_stride * LOGIT_BYTES;
  float logits[PER_LANE];
  u32 keys[PER_LANE];
#pragma unroll
  for (int i = 0; i < PER_LANE; ++i)
    logits[i] = load_logit(row, min(32 * i + lane, r.router_experts - 1)) + 0.0f;  // no -0
#pragma unroll
  for (int i = 0; i < PER_LANE; ++i) {
    const u32 id = 32 * i + lane, key = to_key(logits[i]);
    keys[i] = id >= r.router_experts ? 0 : NARROW ? key & ~1023 | 1023 - id : key;
  }
  u32 my_key = 0, my_id = 0;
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
    for (int i = 0; i < PER_LANE; ++i) total += 32 * i + lane < r.router_experts ? expf(logits[i] - largest) : 0;
#pragma unroll
  for (int distance = 16; distance; distance /= 2) total += __shfl_xor_sync(~0u, total, distance);
  return {skipped ? -1 : int(my_id), mine / total};
}

// An expert's number on this rank, or -1.
template <class Router>
INLINE int local_expert(const Router& r, int id) {
  if (r.expert_map) id = u32(id) < r.map_size ? r.expert_map[id] : -1;
  return u32(id) < r.experts ? id : -1;
}
