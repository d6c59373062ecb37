// Hopper instructions that C++ has no word for. Shared memory is addressed by 32-bit offsets.

using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;
#define INLINE __device__ __forceinline__

INLINE u32 address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

// Overlapped launches. A kernel lets its successor start only once its own predecessor has finished, so before
// it waits a kernel may already read what any but its direct predecessor wrote.
INLINE void await_predecessor() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
INLINE void release_successor() { asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory"); }

// True in one thread of the warp. Unlike `lane == 0`, it lets the compiler issue bulk copies without a loop.
INLINE bool elect_one() {
  u32 elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}

INLINE void barrier_init(u32 barrier, u32 arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

INLINE void barrier_wait(u32 barrier, u32 parity) {
  asm volatile("{ .reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra again; }"
               ::"r"(barrier), "r"(parity) : "memory");
}

INLINE bool barrier_passed(u32 barrier, u32 parity) {
  u32 passed;
  asm volatile("{ .reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
               : "=r"(passed) : "r"(barrier), "r"(parity) : "memory");
  return passed;
}

INLINE void barrier_wait_unless(bool passed, u32 barrier, u32 parity) {
  if (__builtin_expect(!passed, 0)) barrier_wait(barrier, parity);
}

INLINE void barrier_arrive_if(bool condition, u32 barrier) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0; @p mbarrier.arrive.shared::cta.b64 _, [%0]; }"
               ::"r"(barrier), "r"(u32(condition)) : "memory");
}

INLINE void barrier_expect(u32 barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

INLINE void barrier_arrive_after_copies(u32 barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

INLINE u64 cache_policy(bool read_once) {
  u64 first, normal;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(first));
  asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(normal));
  return read_once ? first : normal;
}

INLINE void copy_bulk(u32 to, const void* from, u32 bytes, u32 barrier, u64 policy) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
               " [%0], [%1], %2, [%3], %4;" ::"r"(to), "l"(from), "r"(bytes), "r"(barrier), "l"(policy) : "memory");
}

INLINE void prefetch_bulk(const void* from, u32 bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes) : "memory");
}

// Writes 16 bytes: the first `bytes` from `column + 16 * row`, and then zeros.
INLINE void copy_16_if(bool condition, u32 to, const void* column, u32 row, u32 bytes) {
  asm volatile("{ .reg .u64 a; .reg .pred p; setp.ne.u32 p, %4, 0; mad.wide.u32 a, %2, 16, %1;"
               "@p cp.async.cg.shared.global [%0], [a], 16, %3; }"
               ::"r"(to), "l"(column), "r"(row), "r"(bytes), "r"(u32(condition)) : "memory");
}

INLINE void copy_16_once(u32 to, const void* from) {
  asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2;"
               ::"r"(to), "l"(from), "l"(cache_policy(true)) : "memory");
}

INLINE void end_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for this thread's copies, but for those before the last PENDING calls of `end_copies`.
template <int PENDING>
INLINE void await_older_copies() { asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory"); }

INLINE void copy_4_if(bool condition, u32 to, const void* from) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p cp.async.ca.shared.global [%0], [%1], 4; }"
               ::"r"(to), "l"(from), "r"(u32(condition)) : "memory");
}

INLINE int bits(int x) { return x; }
INLINE int bits(float x) { return __float_as_int(x + 0.0f); }  // a mere move makes ptxas serialize the MMAs

// Writes four words to the cluster's first block, and counts their bytes at a barrier there.
template <class Word>
INLINE void send_to_first(u32 to, const Word* w, u32 barrier) {
  asm volatile("{ .reg .u32 a, b; mapa.shared::cluster.u32 a, %0, 0; mapa.shared::cluster.u32 b, %1, 0;"
               "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [a], {%2, %3, %4, %5}, [b]; }"
               ::"r"(to), "r"(barrier), "r"(bits(w[0])), "r"(bits(w[1])), "r"(bits(w[2])), "r"(bits(w[3])) : "memory");
}

INLINE void await_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

INLINE int load_word(u32 from) {
  int word;
  asm volatile("ld.shared.b32 %0, [%1];" : "=r"(word) : "r"(from) : "memory");
  return word;
}

INLINE void store_word(u32 to, int word) { asm volatile("st.shared.b32 [%0], %1;" ::"r"(to), "r"(word) : "memory"); }

INLINE void load_matrices(u32 (&to)[4], u32 row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(row) : "memory");
}

INLINE void store_transposed(u32 row, u32 first, u32 second) {
  asm volatile("stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [%0], {%1, %2};"
               ::"r"(row), "r"(first), "r"(second) : "memory");
}

INLINE void mma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void mma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int PENDING>
INLINE void mma_wait() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory"); }

// Keeps the compiler from moving a use of an accumulator across this point.
INLINE void pin(int& x) { asm volatile("" : "+r"(x)::"memory"); }
INLINE void pin(float& x) { asm volatile("" : "+f"(x)::"memory"); }

// Keeps eight words from being computed elsewhere, such as after the wait that they should overlap.
INLINE void keep_here(u32 (&w)[8]) {
  asm volatile("" : "+r"(w[0]), "+r"(w[1]), "+r"(w[2]), "+r"(w[3]), "+r"(w[4]), "+r"(w[5]), "+r"(w[6]), "+r"(w[7]));
}

// Rows of 128 bytes in groups of eight, each row's 16-byte pieces permuted by XOR with its number.
INLINE u64 swizzled_operand(u32 address) { return 1ull << 62 | 64ull << 32 | 1ull << 16 | address >> 4 & 0x3fff; }

INLINE u32 permute(u32 a, u32 b, u32 selector) {
  u32 result;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(selector));
  return result;
}

// Conversions between float and a 16-bit type: bfloat16 if BRAIN, and float16 otherwise.
template <bool BRAIN>
INLINE u32 narrow_pair(float low, float high) {
  u32 pair;
  if constexpr (BRAIN) asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  else asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  return pair;
}

template <bool BRAIN>
INLINE float widen(unsigned short bits) {
  float value = __uint_as_float(u32(bits) << 16);
  if constexpr (!BRAIN) asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}
