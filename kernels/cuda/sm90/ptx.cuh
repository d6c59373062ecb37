// Hopper's own instructions: mbarriers, bulk copies, clusters and wgmma.

// True in one thread of the warp. Unlike `lane == 0`, it lets the compiler issue bulk copies without a loop.
INLINE bool elect_one() {
  u32 elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}

INLINE void mbarrier_init(u32 barrier, u32 arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

INLINE void mbarrier_wait(u32 barrier, u32 parity) {
  asm volatile("{ .reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra again; }"
               ::"r"(barrier), "r"(parity) : "memory");
}

INLINE bool mbarrier_test(u32 barrier, u32 parity) {
  u32 passed;
  asm volatile("{ .reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
               : "=r"(passed) : "r"(barrier), "r"(parity) : "memory");
  return passed;
}

INLINE void mbarrier_wait_unless(bool passed, u32 barrier, u32 parity) {
  if (__builtin_expect(!passed, 0)) mbarrier_wait(barrier, parity);
}

INLINE void mbarrier_arrive_if(bool condition, u32 barrier) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0; @p mbarrier.arrive.shared::cta.b64 _, [%0]; }"
               ::"r"(barrier), "r"(u32(condition)) : "memory");
}

INLINE void mbarrier_expect_tx(u32 barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

INLINE void cp_async_mbarrier_arrive(u32 barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

INLINE void cp_async_bulk(u32 to, const void* from, u32 bytes, u32 barrier, u64 policy) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
               " [%0], [%1], %2, [%3], %4;" ::"r"(to), "l"(from), "r"(bytes), "r"(barrier), "l"(policy) : "memory");
}

INLINE void prefetch_bulk(const void* from, u32 bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes) : "memory");
}

// Writes four words to the cluster's first block, and counts their bytes at a barrier there.
template <class Word>
INLINE void send_to_first(u32 to, const Word* w, u32 barrier) {
  asm volatile("{ .reg .u32 a, b; mapa.shared::cluster.u32 a, %0, 0; mapa.shared::cluster.u32 b, %1, 0;"
               "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [a], {%2, %3, %4, %5}, [b]; }"
               ::"r"(to), "r"(barrier), "r"(bits(w[0])), "r"(bits(w[1])), "r"(bits(w[2])), "r"(bits(w[3])) : "memory");
}

INLINE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int PENDING>
INLINE void wgmma_wait() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory"); }

// Keeps the compiler from moving a use of an accumulator across this point.
INLINE void pin(int& x) { asm volatile("" : "+r"(x)::"memory"); }
INLINE void pin(float& x) { asm volatile("" : "+f"(x)::"memory"); }

// Keeps eight words from being computed elsewhere, such as after the wait that they should overlap.
INLINE void keep_here(u32 (&w)[8]) {
  asm volatile("" : "+r"(w[0]), "+r"(w[1]), "+r"(w[2]), "+r"(w[3]), "+r"(w[4]), "+r"(w[5]), "+r"(w[6]), "+r"(w[7]));
}

// Rows of 128 bytes in groups of eight, each row's 16-byte pieces permuted by XOR with its number.
INLINE u64 swizzled_operand(u32 address) { return 1ull << 62 | 64ull << 32 | 1ull << 16 | address >> 4 & 0x3fff; }
