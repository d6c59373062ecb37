// The part of top_k.cuh for routers that choose by scores: sigmoid, biased, grouped or scaled ones.
// CHOICE_BIAS_BYTES is 0 without a bias.

enum Score { SOFTMAX, SIGMOID, SQRT_SOFTPLUS };  // in the order of `SCORES` in moe/routing.py

INLINE float reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// From one of a token's logits to its score, within a few of float32's last bits. No step branches, as an exact
// division or root would: a lane's scores must overlap.
struct Scorer {
  float largest, total = 0;  // for softmax

  INLINE Scorer(const float (&logits)[PER_LANE], int experts) : largest(logits[0]) {
    if constexpr (SCORE == SOFTMAX) {
#pragma unroll
      for (const float logit : logits) largest = fmaxf(largest, logit);
      largest = from_key(__reduce_max_sync(~0u, to_key(largest)));
#pragma unroll
      for (int i = 0; i < PER_LANE; ++i) total += 32 * i + threadIdx.x % 32 < experts ? expf(logits[i] - largest) : 0;
      total = warp_sum(total);
    }
  }

  INLINE float operator()(float logit) const {
    if constexpr (SCORE == SOFTMAX) return expf(logit - largest) * reciprocal(total);
    if constexpr (SCORE == SIGMOID) return reciprocal(1 + expf(-logit));
    // For x up to 1, log(1 + x) = 2 artanh(z) with z = x / (2 + x), whose series is quick.
    const float x = expf(-fabsf(logit)), z = x * reciprocal(2 + x);
    float series = 2.0f / 13;
#pragma unroll
    for (int n = 11; n > 0; n -= 2) series = fmaf(series, z * z, 2.0f / n);
    float score = fmaf(series, z, fmaxf(logit, 0));
    asm("sqrt.approx.ftz.f32 %0, %0;" : "+f"(score));
    return score;
  }
};

// The group's best key, or with a bias the key of the sum of its best two.
INLINE u32 group_key(const u32 (&keys)[PER_LANE], u32 group) {
  const u32 lane = threadIdx.x % 32;
  u32 first = 0, second = 0;
#pragma unroll
  for (int i = 0; i < PER_LANE; ++i) {
    if (32 * i >= (group + 1) * GROUP_EXPERTS || 32 * (i + 1) <= group * GROUP_EXPERTS) continue;
    const u32 key = 32 * i + lane - group * GROUP_EXPERTS < GROUP_EXPERTS ? keys[i] : 0;
    second = max(second, min(first, key)), first = max(first, key);
  }
  const u32 best = __reduce_max_sync(~0u, first);
  if constexpr (CHOICE_BIAS_BYTES > 0) {
    const bool tied = __popc(__ballot_sync(~0u, first == best)) > 1;
    return to_key(from_key(best) + from_key(__reduce_max_sync(~0u, first == best && !tied ? second : first)));
  } else {
    return best;
  }
}

// Clears the keys outside the TOP_GROUPS best groups. Lane g finds the rank of group g.
INLINE void keep_top_groups(u32 (&keys)[PER_LANE]) {
  const u32 lane = threadIdx.x % 32;
  u32 all[GROUPS], mine = 0, rank = 0;
#pragma unroll
  for (u32 group = 0; group < GROUPS; ++group)
    if (all[group] = group_key(keys, group); group == lane) mine = all[group];
#pragma unroll
  for (u32 group = 0; group < GROUPS; ++group) rank += group < lane ? all[group] >= mine : all[group] > mine;
  const u32 kept = __ballot_sync(~0u, rank < TOP_GROUPS);
#pragma unroll
  for (int i = 0; i < PER_LANE; ++i)
    if (!(kept >> (32 * i + lane) / GROUP_EXPERTS % 32 & 1)) keys[i] = 0;
}

template <class Router>
INLINE Share choose_from(const Router& r, const char* row, const float (&logits)[PER_LANE]) {
  const int lane = threadIdx.x % 32;
  float biases[PER_LANE] = {};
  if constexpr (CHOICE_BIAS_BYTES > 0)
#pragma unroll
    for (int i = 0; i < PER_LANE; ++i)
      biases[i] = load_float<CHOICE_BIAS_BYTES, CHOICE_BIAS_BF16>(r.choice_bias, expert_of(r, i));
  const Scorer score(logits, r.router_experts);
  u32 keys[PER_LANE];
#pragma unroll
  for (int i = 0; i < PER_LANE; ++i) keys[i] = to_key(score(logits[i]) + biases[i]);
  if (32 * (PER_LANE - 1) + lane >= r.router_experts) keys[PER_LANE - 1] = 0;
  if constexpr (TOP_GROUPS < GROUPS) keep_top_groups(keys);
  const u32 id = take_largest(keys, r.top_k).id;
  const float mine = lane < r.top_k ? score(load_logit(row, id)) : 0;  // keeping every score would spill registers
  return {id, mine * ROUTED_SCALE, r.renormalize ? warp_sum(mine) + 1e-20f : 1};
}
