// The end of a GEMM's tile: scales, bias, activation, rounding and the stores.

// Scales the sums, then turns each 16 tokens round in shared memory, so that a thread stores 8 adjacent channels.
// `token_scales()` is where the rows' scales are, in shared memory.
template <class Where>
INLINE void epilogue(const Params& p, const WorkTile& work, Accumulators& acc, const float (&scales)[FRAGS_N][2],
                     Where token_scales, int warp, int lane) {
  constexpr int PASSES = OCTETS == 4 ? 2 : 1, BYTES = QUANTIZED ? 1 : 2;
  const int first = (work.block * 4 + warp * FRAGS_N) * (GATED ? 8 : 16), channel = first + lane % OCTETS * 8;
  float bias[2 * FRAGS_N] = {};
  if constexpr (BIASED)
#pragma unroll
    for (int i = 0; i < 2 * FRAGS_N; ++i) {
      const int own = min(first + (GATED ? i / 2 : i) * 8 + lane / 4, p.n - 1) + (GATED ? i % 2 * p.n : 0);
      bias[i] = widen<BF16>(p.bias[work.expert * p.bias_stride + own]);
    }
  const float factor = QUANTIZED ? 1.0f / p.out_scales[work.expert * p.out_scale_stride] : 0;
  const i64 pitch = i64(p.out_stride) * BYTES;
  char* to = p.out + (work.first + lane / OCTETS) * pitch + channel * BYTES;
  int left = channel < p.n && lane / OCTETS < 16 ? work.rows - lane / OCTETS : 0;
  char* const turned = shared->transposed[warp];
  uint4 pieces[PASSES];
  const auto store = [&] {  // called a turn late, so that no instruction waits for shared memory
#pragma unroll
    for (const uint4& v : pieces) {
      if (left > 0) {
        if constexpr (QUANTIZED)
          *reinterpret_cast<uint2*>(to) = {quantize_four(v.x, v.y, factor), quantize_four(v.z, v.w, factor)};
        else
          *reinterpret_cast<uint4*>(to) = v;
      }
      to += 16 / PASSES * pitch, left -= 16 / PASSES;
    }
  };
  const float2* row_scales = reinterpret_cast<const float2*>(token_scales()) + lane % 4;
  float2 rows[2] = {row_scales[0], row_scales[4]};
#pragma unroll
  for (int token = 0; token < TILE_M; token += 16) {
    if (token && token >= work.rows) break;
    u32 pairs[OCTETS][2];
#pragma unroll
    for (int t = 0; t < 2; ++t) {
      const float2 row = rows[t];
      if (token + 16 < TILE_M) rows[t] = row_scales[token / 2 + 8 + 4 * t];
#pragma unroll
      for (int s = 0; s < FRAGS_N; ++s) {
        float y[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const float scaled = float(acc[s][token / 2 + 4 * t + i]) * scales[s][i / 2];
          y[i] = fmaf(scaled, i % 2 ? row.y : row.x, bias[2 * s + i / 2]);
          if constexpr (ACTIVATES && !GATED) y[i] = activate(y[i]);
        }
        if constexpr (GATED) {
          pairs[s][t] = narrow_pair<BF16>(activate(y[0], y[2]), activate(y[1], y[3]));
        } else {
          pairs[2 * s][t] = narrow_pair<BF16>(y[0], y[1]);
          pairs[2 * s + 1][t] = narrow_pair<BF16>(y[2], y[3]);
        }
      }
    }
    if (token) store();
    __syncwarp();
#pragma unroll
    for (int o = 0; o < OCTETS; ++o)
      store_transposed(address(turned) + o * OCTET_BYTES, lane, pairs[o][0], pairs[o][1]);
    __syncwarp();
#pragma unroll
    for (int i = 0; i < PASSES; ++i)
      pieces[i] =
          *reinterpret_cast<const uint4*>(turned + lane % OCTETS * OCTET_BYTES + (8 * i + lane / OCTETS % 16) * 16);
  }
  store();
  __syncwarp();
}
