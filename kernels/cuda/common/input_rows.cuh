// How a decode kernel brings its input rows of K into shared memory, rounded as triton/norm_quant.py rounds them.
// There each takes STEPS x 128 bytes, and has a word of `shared->largest` that starts as zero.

// Sets the predicate p in one thread of the warp.
#if ARCH >= 90
#define ELECT_ONE "elect.sync _|p, 0xffffffff;"
#else
#define ELECT_ONE ".reg .u32 lane; mov.u32 lane, %laneid; setp.eq.u32 p, lane, 0;"
#endif

// The largest magnitudes so far, in each half of `pair`. As integers they keep their order, and NaN is the largest.
INLINE u32 largest_pair(u32 pair, const uint4& v) {
  constexpr u32 MAGNITUDES = 0x7fff7fff;
  return __vmaxu2(__vmaxu2(pair, __vmaxu2(v.x & MAGNITUDES, v.y & MAGNITUDES)),
                  __vmaxu2(v.z & MAGNITUDES, v.w & MAGNITUDES));
}

INLINE u32 largest_in_warp(u32 pair) { return __reduce_max_sync(~0u, max(pair >> 16, pair & 0xffff)); }

INLINE float scale_for(u32 largest) {
  const float scale = widen<BF16>(largest) * float(1.0 / (FP8 ? 448 : 127));
  return scale < 1e-30f ? 1e-30f : scale;
}

// The rows follow each other. The block's first READERS threads share them out, warp by warp.
template <u32 ROWS, u32 READERS>
struct InputRows {
  static constexpr u32 PIECES = K / 8, PADDED = 16 * STEPS, STRIDE = READERS / ROWS;
  static constexpr u32 PASSES = (PADDED + STRIDE - 1) / STRIDE, AT_ONCE = PASSES < 4 ? PASSES : 4;
  const u32 row = threadIdx.x / 32 % ROWS;
  u32 first = threadIdx.x < READERS ? threadIdx.x / 32 / ROWS * 32 + threadIdx.x % 32 : PADDED;
  const uint4* from;
  uint4 held[AT_ONCE];  // this thread's first pieces of 16 bytes

  INLINE InputRows(const char* x) : from(reinterpret_cast<const uint4*>(x) + row * PIECES) {}

  // This thread's row was never written.
  INLINE void skip() { first = PADDED; }

  // Pieces past the row's end are zero.
  INLINE void load(uint4 (&pieces)[AT_ONCE], u32 start) const {
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i) pieces[i] = start + i * STRIDE < PIECES ? from[start + i * STRIDE] : uint4{};
  }

  // Before `measure` and `quantize`.
  INLINE void request() { load(held, first); }

  // Calls `use(index, bytes)` for this thread's pieces.
  template <class Use>
  INLINE void for_each_piece(Use use) const {
    const auto use_all = [&](const uint4 (&pieces)[AT_ONCE], u32 start) {
#pragma unroll
      for (int i = 0; i < AT_ONCE; ++i)
        if (start + i * STRIDE < PADDED) use(start + i * STRIDE, pieces[i]);
    };
    use_all(held, first);
    if constexpr (PASSES > AT_ONCE)
#pragma unroll 1
      for (u32 start = first + AT_ONCE * STRIDE; start < PADDED; start += AT_ONCE * STRIDE) {
        uint4 pieces[AT_ONCE];
        load(pieces, start), use_all(pieces, start);
      }
  }

  INLINE void measure() const {
    u32 pair = 0;
    for_each_piece([&](u32, const uint4& v) { pair = largest_pair(pair, v); });
    const u32 found = largest_in_warp(pair);
    asm volatile("{ .reg .pred p;" ELECT_ONE "@p red.shared.max.u32 [%0], %1; }"
                 ::"r"(address(shared->largest + row)), "r"(found) : "memory");
  }

  // A barrier after `measure`.
  INLINE float dynamic_scale() const { return scale_for(shared->largest[row]); }

  INLINE void quantize(char* to, float scale, u32 pitch = 128 * STEPS) const {
    const float factor = 1.0f / scale;
    for_each_piece([&](u32 i, const uint4& v) {
      reinterpret_cast<uint2*>(to + row * pitch)[i] = {quantize_four(v.x, v.y, factor),
                                                       quantize_four(v.z, v.w, factor)};
    });
  }
};
