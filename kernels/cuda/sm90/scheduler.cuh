// What all warps of gemm.cu share: the arguments, the pipeline of stages, and the order of tiles.

struct Params {
  const char* x;
  const int* sources;  // null: row r reads x[r]
  const float* row_scales;
  const char* values;
  const char* group_scales;
  const float* channel_scales;
  const unsigned short* bias;  // if BIASED
  const float* out_scales;     // one for each expert, if QUANTIZED
  char* out;
  const int4* tiles;  // the count, then (expert, first row, rows) for each; null: `m` cut every `tile_m`
  int m, tile_m, max_tiles, k;
  int n;         // of `out`: half the weight's if GATED
  int blocks_n;  // of 64 weight rows, that are multiplied
  int x_stride, out_stride, row_scale_stride, out_scale_stride;
  int group_m;            // tiles of M that run side by side on one slice of N, and so share its weights in L2
  int tiles_are_settled;  // they were written before the preceding kernel, so weights can be fetched during it
  int weights_read_once;  // then they should not push anything else out of L2
  int prefetch_blocks;    // of each expert, to fetch into L2 while the sort is still running
  int experts;
  int weight_blocks_n;           // of the whole weight
  int launches_dependents_late;  // only after our last fetch, as the next kernel's own would hold this one up
  int bias_stride;               // from one expert to the next
};

constexpr int WARPS = 4 * WARP_GROUPS, BLOCKS_N = WARP_GROUPS * FRAGS_N, THREADS = 32 * (WARPS + 1 + GATHER_WARPS);
constexpr int OCTETS = GATED ? FRAGS_N : 2 * FRAGS_N;  // of output channels, for each warp
constexpr int OCTET_BYTES = 256 + 128 / OCTETS;  // 16 tokens, padded so that reading across octets hits all banks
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
  INLINE void advance() {
    if (++stage == STAGES) stage = 0, phase ^= 1;
  }
};

struct WorkTile {
  int expert, first, rows, block;
};

// The steps of 128 along K: all of them, and the first and the number that are this thread block's.
struct KSteps {
  int all, first, count;
  INLINE KSteps(const Params& p) : all((p.k + 127) / 128) {
    first = blockIdx.x % SPLIT_K * all / SPLIT_K, count = (blockIdx.x % SPLIT_K + 1) * all / SPLIT_K - first;
    __builtin_assume(count > 0);
  }
};

INLINE int4 look_up(const Params& p, int tile) {
  tile = min(tile, p.max_tiles - 1);
  if (p.tiles) return __ldcg(p.tiles + 1 + tile);
  return make_int4(0, tile * p.tile_m, min(p.tile_m, p.m - tile * p.tile_m), 0);
}

// A whole warp calls `run` for each of its thread block's tiles, which it looks up 32 at a time. The
// blocks take turns forwards and then backwards, which evens out tiles that come largest first.
template <class Run>
INLINE void for_each_tile(const Params& p, Run run) {
  for (u32 round = 0;; round += 32) {
    const u32 tiles = p.tiles ? __ldcg(&p.tiles->x) : p.max_tiles;
    const u32 tiles_n = (p.blocks_n + BLOCKS_N - 1) / BLOCKS_N, lane = threadIdx.x % 32;
    const u32 workers = gridDim.x / SPLIT_K, worker = blockIdx.x / SPLIT_K;
    const u32 index = (round + lane) * workers + (lane % 2 ? workers - 1 - worker : worker);
    const u32 start = index / (p.group_m * tiles_n) * p.group_m, within = index - start * tiles_n;
    u32 tile = start + within % p.group_m, tile_n = within / p.group_m;
    int4 entry = look_up(p, tile);  // without waiting for the count, which only the last group needs
    if (const u32 height = tiles - start; height - 1 < p.group_m - 1)
      entry = look_up(p, start + within % height), tile_n = within / height;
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
