// What all warps of gemm.cu share: the pipeline of stages, and the walk through the tiles.

constexpr int WARPS = 4 * WARP_GROUPS, BLOCKS_N = WARP_GROUPS * FRAGS_N, THREADS = 32 * (WARPS + 1 + GATHER_WARPS);
constexpr bool MOVES_REGISTERS = WARP_GROUPS == 2 && GATHER_WARPS == 3 && CTAS_PER_SM == 1;
// ptxas reserves 8 registers throughout the kernel for each M whose MMAs run on into the next step.
constexpr bool DRAINS = TILE_M > 64;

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

// A whole warp calls `run` for each of its thread block's tiles, which it looks up 32 at a time. The
// blocks take turns forwards and then backwards, which evens out tiles that come largest first.
template <class Run>
INLINE void for_each_tile(const Params& p, Run run) {
  for (u32 round = 0;; round += 32) {
    const u32 tiles = p.tiles ? __ldcg(&p.tiles->x) : p.max_tiles;
    const u32 tiles_n = (p.blocks_n + BLOCKS_N - 1) / BLOCKS_N, lane = threadIdx.x % 32;
    const u32 workers = gridDim.x / SPLIT_K, worker = blockIdx.x / SPLIT_K;
    const u32 index = (round + lane) * workers + (lane % 2 ? workers - 1 - worker : worker);
    int4 entry;
    u32 tile_n;
    place_tile(p, index, tiles, tiles_n, entry, tile_n);
    const u32 packed = index < tiles * tiles_n ? entry.x * 512 + entry.z : 0;  // expert and rows in one
    const u32 first = entry.y;
#pragma unroll 1
    for (int i = 0; i < 32; ++i) {
      const int both = __shfl_sync(~0u, packed, i);
      if (!both) return;
      run(WorkTile{both >> 9, int(__shfl_sync(~0u, first, i)), both & 511,
                   int(__shfl_sync(~0u, tile_n, i)) * BLOCKS_N});
    }
  }
}
