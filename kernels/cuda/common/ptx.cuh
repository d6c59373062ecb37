// Instructions of sm_80 and later that C++ has no word for. Shared memory is addressed by 32-bit offsets.
// ARCH is the compute capability whose instructions the code may use.

using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;
#define INLINE __device__ __forceinline__

INLINE u32 address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

// The compiler then knows that a whole warp has the same number, and so branches on it together.
INLINE u32 warp_number() { return __shfl_sync(~0u, threadIdx.x / 32, 0); }

INLINE u64 cache_policy(bool read_once) {
  u64 first, normal;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(first));
  asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(normal));
  return read_once ? first : normal;
}

// Writes 16 bytes: the first `bytes` from `column + 16 * row`, and then zeros.
INLINE void cp_async_16_if(bool condition, u32 to, const void* column, u32 row, u32 bytes) {
  asm volatile("{ .reg .u64 a; .reg .pred p; setp.ne.u32 p, %4, 0; mad.wide.u32 a, %2, 16, %1;"
               "@p cp.async.cg.shared.global [%0], [a], 16, %3; }"
               ::"r"(to), "l"(column), "r"(row), "r"(bytes), "r"(u32(condition)) : "memory");
}

INLINE void cp_async_16(u32 to, const void* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
}

// From sm_90, ptxas 13.0 loses this hint's registers if `to` has a part that all threads share, and the copy traps.
INLINE void cp_async_16_once(u32 to, const void* from) {
  asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2;"
               ::"r"(to), "l"(from), "l"(cache_policy(true)) : "memory");
}

INLINE void cp_async_16_once_if(bool condition, u32 to, const void* from) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %3, 0; @p cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2; }"
               ::"r"(to), "l"(from), "l"(cache_policy(true)), "r"(u32(condition)) : "memory");
}

// The same, and L2 fetches the 256 bytes around them, which memory delivers faster than two halves.
INLINE void cp_async_16_streaming_if(bool condition, u32 to, const void* from) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %3, 0;"
               "@p cp.async.cg.shared.global.L2::cache_hint.L2::256B [%0], [%1], 16, %2; }"
               ::"r"(to), "l"(from), "l"(cache_policy(true)), "r"(u32(condition)) : "memory");
}

INLINE void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for this thread's copies, but for those before the last PENDING calls of `cp_async_commit`.
template <int PENDING>
INLINE void cp_async_wait() { asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory"); }

INLINE void cp_async_4_if(bool condition, u32 to, const void* from) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p cp.async.ca.shared.global [%0], [%1], 4; }"
               ::"r"(to), "l"(from), "r"(u32(condition)) : "memory");
}

INLINE void prefetch(const void* from) { asm volatile("prefetch.global.L1 [%0];" ::"l"(from)); }
INLINE void prefetch_to_l2(const void* from) { asm volatile("prefetch.global.L2 [%0];" ::"l"(from)); }

// The same value, which the compiler must then keep in a register and cannot work out again in a loop.
INLINE u32 in_register(u32 value) { return __shfl_sync(~0u, value, threadIdx.x % 32); }

// The same without an instruction. It stops only the compiler's front end, which would recompute addresses at each use.
template <class T>
INLINE T opaque(T value) {
  if constexpr (sizeof(T) == 8) asm volatile("" : "+l"(value));
  else asm volatile("" : "+r"(value));
  return value;
}

// For a dividend below 2^21, in a quarter of the instructions of `/`. The half outweighs the reciprocal's error.
INLINE u32 small_quotient(u32 dividend, u32 divisor) {
  float reciprocal;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(reciprocal) : "f"(float(divisor)));
  return u32((float(dividend) + 0.5f) * reciprocal);
}

// Of sixteen signed ones.
INLINE int sum_of_bytes(const uint4& v) {
  constexpr int ONES = 0x01010101;
  return __dp4a(int(v.x), ONES, __dp4a(int(v.y), ONES, 0)) + __dp4a(int(v.z), ONES, __dp4a(int(v.w), ONES, 0));
}

INLINE int bits(int x) { return x; }
INLINE int bits(float x) { return __float_as_int(x + 0.0f); }  // a mere move makes ptxas serialize the MMAs

INLINE void cp_async_wait_all() { asm volatile("cp.async.wait_all;" ::: "memory"); }

INLINE int load_word(u32 from) {
  int word;
  asm volatile("ld.shared.b32 %0, [%1];" : "=r"(word) : "r"(from) : "memory");
  return word;
}

template <class Word>
INLINE void load_words(Word (&to)[2], u32 from) {
  asm volatile("ld.shared.v2.b32 {%0, %1}, [%2];" : "=r"(to[0]), "=r"(to[1]) : "r"(from) : "memory");
}

INLINE void load_words(u32 (&to)[4], u32 from) {
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(from) : "memory");
}

// The other threads keep their words.
INLINE void load_words_if(bool condition, u32 (&to)[4], u32 from) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %5, 0; @p ld.shared.v4.b32 {%0, %1, %2, %3}, [%4]; }"
               : "+r"(to[0]), "+r"(to[1]), "+r"(to[2]), "+r"(to[3]) : "r"(from), "r"(u32(condition)) : "memory");
}

INLINE void add_to_word(u32 to, int word) {
  asm volatile("red.shared.add.u32 [%0], %1;" ::"r"(to), "r"(word) : "memory");
}

INLINE void store_word(u32 to, int word) { asm volatile("st.shared.b32 [%0], %1;" ::"r"(to), "r"(word) : "memory"); }

INLINE void ldmatrix(u32 (&to)[4], u32 row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(row) : "memory");
}

// Stores two 8 x 8 matrices of 16-bit values, each transposed, as 16 rows of 16 bytes.
INLINE void store_transposed(u32 to, int lane, u32 first, u32 second) {
  if constexpr (ARCH >= 90) {
    asm volatile("stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [%0], {%1, %2};"
                 ::"r"(to + lane % 16 * 16), "r"(first), "r"(second) : "memory");
  } else {
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(first));
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(second));
    store_word(to + 4 * lane, first), store_word(to + 128 + 4 * lane, second);
  }
}

INLINE u32 prmt(u32 a, u32 b, u32 selector) {
  u32 result;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(selector));
  return result;
}

INLINE u32 half_fma(u32 a, u32 b, u32 c) {
  asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

INLINE u32 repeat_half(u32 pair, bool second) {
  if (second) asm("{ .reg .f16 a, b; mov.b32 {a, b}, %0; mov.b32 %0, {b, b}; }" : "+r"(pair));
  else asm("{ .reg .f16 a, b; mov.b32 {a, b}, %0; mov.b32 %0, {a, a}; }" : "+r"(pair));
  return pair;
}

// The high 16 bits, which must be a finite float16, in both halves. This spares the busy integer unit a shift.
INLINE u32 high_half(u32 pair) { return half_fma(repeat_half(pair, true), 0x3c003c00, 0); }

// Conversions between float and a 16-bit type: bfloat16 if IS_BF16, and float16 otherwise.
template <bool IS_BF16>
INLINE u32 narrow_pair(float low, float high) {
  u32 pair;
  if constexpr (IS_BF16) asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  else asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  return pair;
}

template <bool IS_BF16>
INLINE float widen(unsigned short bits) {
  float value = __uint_as_float(u32(bits) << 16);
  if constexpr (!IS_BF16) asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}
