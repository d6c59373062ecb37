// What all warps of gemm.cu share: the pipeline of stages, and the walk through the tiles.

constexpr int WARPS = 4 * WARP_GROUPS, BLOCKS_N = WARP_GROUPS * FRAGS_N, THREADS = 32 * (WARPS + 1 + GATHER_WARPS);
// The producers, if they are a whole warp group, give registers to two that multiply.
constexpr bool MOVES_REGISTERS = WARP_GROUPS == 2 && GATHER_WARPS == 3 && CTAS_PER_SM <= 2;
constexpr int PRODUCER_REGISTERS = CTAS_PER_SM == 1 ? 40 : 32, CONSUMER_REGISTERS = CTAS_PER_SM == 1 ? 232 : 104;
// ptxas reserves 8 registers throughout the kernel for each M whose MMAs run on into the next step.
constexpr bool DRAINS = TILE_M > 64 || MOVES_REGISTERS && CTAS_PER_SM > 1;

// Tall tiles wait for the tensor cores, which are alike on every multiprocessor.
constexpr u32 EIGHTHS_IN_TURNS = TILE_M <= 64 ? 4 : 7, POSTS = 8;

constexpr int PARTIAL_QUADS = (SPLIT_K - 1) * FRAGS_N * TILE_M / 8 * 32 * WARPS;

struct alignas(16) Quad {
  Acc acc[4];
};

struct Shared {
  char tokens[STAGES][TILE_M * 128];
  char codes[STAGES][BLOCKS_N * 4096];
  int scales[STAGES][BLOCKS_N][WORDS][32];
  float channel_scales[STAGES][BLOCKS_N * 64];  // these two come with a tile's first stage
  float new_row_scales[STAGES][TILE_M];
  char transposed[WARPS][OCTETS * OCTET_BYTES];
  float row_scales[WARPS][TILE_M];
  Quad partial[PARTIAL_QUADS + 1];
  int4 posts[POSTS];  // a ring of `WorkTile`s
  u64 posted[POSTS], taken[POSTS];
  u64 full[STAGES], empty[STAGES], reduced;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);
extern __shared__ __align__(1024) Shared shared[];

// A position in the pipeline. Each stage has a full and an empty barrier, whose phase flips with every round.
struct Pipeline {
  u32 base = __shfl_sync(~0u, ::address(shared), 0);  // or the loops would read a slow special register for it
  u32 stage = 0, phase = 0;
  INLINE u32 address(const void* field) const { return base + (::address(field) - ::address(shared)); }
  INLINE u32 full() const { return address(&shared->full[stage]); }
  INLINE u32 empty() const { return address(&shared->empty[stage]); }
  INLINE u32 codes_address() const { return address(shared->codes[stage]); }
  INLINE u32 scales_address() const { return address(shared->scales[stage]); }
  INLINE void advance() {
    if (++stage == STAGES) stage = 0, phase ^= 1;
  }
};

// The steps of 128 along K: all of them, and the first and the number that are this thread block's.
struct KSteps {
  int all, first, count;
  INLINE KSteps(const Params& p) : all((p.k + 127) / 128) {
    first = blockIdx.x % SPLIT_K * all / SPLIT_K, count = (blockIdx.x % SPLIT_K + 1) * all / SPLIT_K - first;
    __builtin_assume(count > 0);
  }
};

// The weights' warp calls `run` for each of its thread block's tiles, and posts them for the other warps.
//
// The blocks first take turns, forwards and then backwards, which evens out tiles that come largest first. Memory
// serves some of them faster than others, so they claim the remaining tiles as they get to them.
template <class Run>
INLINE void schedule_tiles(const Params& p, KSteps steps, Run run) {
  const u32 tiles = p.tiles ? __ldcg(&p.tiles->x) : p.max_tiles;
  const u32 tiles_n = (p.blocks_n + BLOCKS_N - 1) / BLOCKS_N, lane = threadIdx.x % 32, total = tiles * tiles_n;
  const u32 workers = gridDim.x / SPLIT_K, worker = blockIdx.x / SPLIT_K;
  const u32 per_claim = steps.all >= 4 ? 1 : steps.all >= 2 ? 2 : 4;  // tiles that outlast a claim's latency
  u32 index = lane * workers + (lane % 2 ? workers - 1 - worker : worker);  // each lane looks one up
  for (u32 done = 0;;) {
    int4 entry;
    u32 tile_n;
    place_tile(p, index, tiles, tiles_n, entry, tile_n);
    const u32 turns = p.claims && total > workers ? max(total * EIGHTHS_IN_TURNS / (8 * workers), 1u) : ~0u;
    const u32 packed = index < total ? entry.x * 512 + entry.z : 0;  // expert and rows in one
    const u32 first = entry.y, count = done < turns ? min(turns - done, 32u) : per_claim;
#pragma unroll 1
    for (int i = 0; i < count; ++i, ++done) {
      const int both = __shfl_sync(~0u, packed, i);
      const WorkTile work{both >> 9, int(__shfl_sync(~0u, first, i)), both & 511,
                          int(__shfl_sync(~0u, tile_n, i)) * BLOCKS_N};
      mbarrier_wait(address(&shared->taken[done % POSTS]), done / POSTS % 2 ^ 1);
      if (lane == 0) shared->posts[done % POSTS] = make_int4(work.expert, work.first, work.rows, work.block);
      mbarrier_arrive_if(lane == 0, address(&shared->posted[done % POSTS]));
      if (!both) return;
      run(work);
    }
    index += 32 * workers;
    if (done >= turns) {
      // Every block ends on one claim that is not full. So their number is known, and the last wraps round to zero.
      u32 claim = 0;
      if (lane == 0) claim = atomicInc(p.claims, (total - turns * workers) / per_claim + workers - 1);
      index = turns * workers + __shfl_sync(~0u, claim, 0) * per_claim + lane;
    }
  }
}

// A whole warp calls `run` for each posted tile. One without rows is the end.
template <class Run>
INLINE void for_each_tile(Run run) {
#pragma unroll 1
  for (u32 done = 0;; ++done) {
    mbarrier_wait(address(&shared->posted[done % POSTS]), done / POSTS % 2);
    const int4 post = shared->posts[done % POSTS];
    const int rows = __shfl_sync(~0u, post.z, 0);  // so that the compiler knows that the warp branches together
    mbarrier_arrive_if(true, address(&shared->taken[done % POSTS]));
    if (!rows) return;
    run(WorkTile{post.x, post.y, rows, post.w});
  }
}
