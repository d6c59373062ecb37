// What all warps of gemm.cu share: the arguments, the ring of stages, and the order of work.

struct Problem {
  const char* x;
  const int* sources;  // null: row r reads x[r]
  const float* row_scales;
  const char* values;
  const char* group_scales;
  const float* channel_scales;
  const unsigned short* bias;  // may be null
  const float* out_scales;     // one for each expert, if QUANTIZED
  char* out;
  const int4* tiles;  // the count, then (expert, first row, rows) for each; null: `rows` cut every `tile_rows`
  int rows, tile_rows, most_tiles, columns, outputs, blocks, x_stride, out_stride, row_scale_stride, out_scale_stride;
  int band;               // tiles that take each column together, and so share its weights in L2
  int tiles_are_settled;  // they were written before the preceding kernel, so weights can be fetched during it
  int weights_read_once;  // then they should not push anything else out of L2
  int early_blocks;       // of each expert, to fetch into L2 while the sort is still running
  int experts;
  int all_blocks;  // of the weight, of which `blocks` are multiplied
  int releases_late;  // the next kernel starts only after our last fetch, as its own would hold this one up
};

constexpr int WARPS = 4 * WARP_GROUPS, BLOCKS = WARP_GROUPS * SLABS, THREADS = 32 * (WARPS + 1 + GATHER_WARPS);
constexpr int GROUPS = 128 / GROUP;              // in one stage
constexpr int OCTETS = GATED ? SLABS : 2 * SLABS;  // of output channels, for each warp
constexpr int OCTET_BYTES = 256 + 128 / OCTETS;  // 16 tokens, padded so that reading across octets hits all banks
constexpr bool MOVES_REGISTERS = WARP_GROUPS == 2 && GATHER_WARPS == 3 && RESIDENT == 1;
// ptxas reserves 8 registers throughout the kernel for each width whose MMAs run on into the next step.
constexpr bool DRAINS = TOKENS > 64;

constexpr int PARTIAL_QUADS = (SPLIT - 1) * SLABS * TOKENS / 8 * 32 * WARPS;

struct alignas(16) Quad {
  Sum sums[4];
};

struct Shared {
  char tokens[STAGES][TOKENS * 128];
  char codes[STAGES][BLOCKS * 4096];
  int scales[STAGES][BLOCKS][GROUPS][32];
  float channel_scales[STAGES][BLOCKS * 64];  // these two come with a tile's first stage
  float new_row_scales[STAGES][TOKENS];
  char transposed[WARPS][OCTETS * OCTET_BYTES];
  float row_scales[WARPS][TOKENS];
  Quad partial[PARTIAL_QUADS + 1];
  u64 filled[STAGES], emptied[STAGES], joined;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);
extern __shared__ __align__(1024) Shared shared[];

// A position in the ring of stages.
struct Ring {
  u32 base = __shfl_sync(~0u, ::address(shared), 0);  // or the loops would read a slow special register for it
  u32 stage = 0, lap = 0;
  INLINE u32 address(const void* field) const { return base + (::address(field) - ::address(shared)); }
  INLINE u32 filled() const { return address(&shared->filled[stage]); }
  INLINE u32 emptied() const { return address(&shared->emptied[stage]); }
  INLINE void advance() {
    if (++stage == STAGES) stage = 0, lap ^= 1;
  }
};

struct Work {
  int expert, first, rows, block;
};

// The steps of 128 columns: all of them, and the first and the number that are this thread block's.
struct Steps {
  int all, first, count;
  INLINE Steps(const Problem& p) : all((p.columns + 127) / 128) {
    first = blockIdx.x % SPLIT * all / SPLIT, count = (blockIdx.x % SPLIT + 1) * all / SPLIT - first;
    __builtin_assume(count > 0);
  }
};

INLINE int4 look_up(const Problem& p, int tile) {
  tile = min(tile, p.most_tiles - 1);
  if (p.tiles) return __ldcg(p.tiles + 1 + tile);
  return make_int4(0, tile * p.tile_rows, min(p.tile_rows, p.rows - tile * p.tile_rows), 0);
}

// A whole warp calls `run` for each of its thread block's pieces of work, which it looks up 32 at a time. The
// blocks take turns forwards and then backwards, which evens out tiles that come largest first.
template <class Run>
INLINE void for_each_work(const Problem& p, Run run) {
  for (u32 round = 0;; round += 32) {
    const u32 tiles = p.tiles ? __ldcg(&p.tiles->x) : p.most_tiles;
    const u32 across = (p.blocks + BLOCKS - 1) / BLOCKS, lane = threadIdx.x % 32;
    const u32 workers = gridDim.x / SPLIT, worker = blockIdx.x / SPLIT;
    const u32 index = (round + lane) * workers + (lane % 2 ? workers - 1 - worker : worker);
    const u32 start = index / (p.band * across) * p.band, within = index - start * across;
    u32 tile = start + within % p.band, column = within / p.band;
    int4 entry = look_up(p, tile);  // without waiting for the count, which only the last band needs
    if (const u32 height = tiles - start; height - 1 < p.band - 1)
      entry = look_up(p, start + within % height), column = within / height;
    const u32 owner = index < tiles * across ? entry.x * 512 + entry.z : 0, first = entry.y;  // expert and rows in one
#pragma unroll 1
    for (int i = 0; i < 32; ++i) {
      const int both = __shfl_sync(~0u, owner, i);
      if (!both) return;
      run(Work{both >> 9, int(__shfl_sync(~0u, first, i)), both & 511, int(__shfl_sync(~0u, column, i)) * BLOCKS});
    }
  }
}
