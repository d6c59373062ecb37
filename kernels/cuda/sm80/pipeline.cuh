// The ring of stages in gemm.cu, and the copies that fill it.

// A set is WARPS warps that span a tile's N. With split-K, a thread block's sets take turns at the steps of 128.
constexpr int SET_THREADS = 32 * WARPS, THREADS = SPLIT_K * SET_THREADS, BLOCKS_N = WARPS * FRAGS_N / 4;
constexpr int SUMS = FRAGS_N * TILE_M / 2;  // of a thread

struct alignas(128) Stage {
  char tokens[TILE_M * 128];  // each row's 16-byte pieces are permuted by XOR with its number
  char codes[BLOCKS_N * 4096];
  int scales[BLOCKS_N * WORDS * 32];

  INLINE u32 codes_address() const { return address(codes); }
  INLINE u32 scales_address() const { return address(scales); }
};

// What comes with a tile's first stage, and stays until its epilogue. The copies are fewer than STAGES steps ahead, and
// so fewer than STAGES tiles.
struct alignas(16) Header {
  WorkTile work;  // with no rows after the last tile
  float channel_scales[BLOCKS_N * 64];
  float row_scales[TILE_M];
};

struct Shared {
  Stage stages[STAGES][SPLIT_K];
  Header headers[STAGES];
  WorkTile upcoming[32];
  char transposed[WARPS][OCTETS * OCTET_BYTES];
  Acc partial[(SPLIT_K - 1) * SUMS * SET_THREADS + 4];
};
static_assert(sizeof(Shared) <= SHARED_BYTES && STAGES >= 2);
extern __shared__ __align__(128) Shared shared[];

INLINE u32 next_in_ring(u32 place) { return place + 1 == STAGES ? 0 : place + 1; }
INLINE u32 own_set() { return SPLIT_K == 1 ? 0 : threadIdx.x / SET_THREADS; }

// The steps that a tile takes, and where this thread's set is in K at one of them.
INLINE int count_steps(const Params& p) { return (p.k + 128 * SPLIT_K - 1) / (128 * SPLIT_K); }
INLINE int first_column(int step) { return (step * SPLIT_K + own_set()) * 128; }

// Fills `upcoming`. The thread blocks take turns forwards and then backwards, which evens out tiles that come largest
// first.
INLINE void look_ahead(const Params& p, u32 first_round) {
  if (const u32 lane = threadIdx.x; lane < 32) {
    const u32 tiles = p.tiles ? __ldcg(&p.tiles->x) : p.max_tiles, tiles_n = (p.blocks_n + BLOCKS_N - 1) / BLOCKS_N;
    const u32 index = (first_round + lane) * gridDim.x + (lane % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
    int4 entry;
    u32 tile_n;
    place_tile(p, index, tiles, tiles_n, entry, tile_n);
    shared->upcoming[lane] = {entry.x, entry.y, index < tiles * tiles_n ? entry.z : 0, int(tile_n) * BLOCKS_N};
  }
  __syncthreads();
}

// Every thread's share of the copies. They run on from one tile into the next, so that memory is busy in the epilogue.
// Rows past a tile's last, of tokens or of weights, keep stale bytes, which reach no stored output.
struct Fetcher {
  static constexpr int AT_ONCE = SET_THREADS / 8;  // rows of tokens, with eight threads for each
  static constexpr int PASSES = (TILE_M + AT_ONCE - 1) / AT_ONCE;
  const Params& p;
  const u32 thread = threadIdx.x % SET_THREADS;
  u32 round = 0;
  int step = 0;
  int rows, blocks;
  u32 block, sources[PASSES];

  INLINE Fetcher(const Params& p) : p(p) {}

  INLINE void begin_tile() {
    if (round % 32 == 0) look_ahead(p, round);
    const WorkTile work = shared->upcoming[round % 32];
    rows = work.rows, blocks = rows ? min(BLOCKS_N, p.blocks_n - work.block) : 0;
    block = (work.expert * ((p.k + 127) / 128) + own_set()) * p.weight_blocks_n + work.block;
#pragma unroll
    for (int i = 0; i < PASSES; ++i) {
      const int row = i * AT_ONCE + thread / 8;
      sources[i] = p.sources && row < rows ? __ldcg(p.sources + work.first + row) : work.first + row;
    }
    Header& to = shared->headers[round++ % STAGES];
    if (threadIdx.x == 0) to.work = work;
    if (threadIdx.x < 16 * blocks)
      cp_async_16(address(to.channel_scales + 4 * thread),
                  p.channel_scales + (i64(work.expert) * p.weight_blocks_n + work.block) * 64 + 4 * thread);
#pragma unroll
    for (int i = 0; i < PASSES; ++i) {
      const int row = i * AT_ONCE + thread / 8;
      cp_async_4_if(thread % 8 == 0 && own_set() == 0 && row < rows, address(to.row_scales + row),
                    p.row_scales + sources[i] * p.row_scale_stride);
      sources[i] *= p.x_stride / 16;
    }
  }

  INLINE void copy(Stage& to) const {
    const char* const codes = p.values + u64(block) * 4096 + 16 * thread;
#pragma unroll
    for (int at = 0; at < BLOCKS_N * 4096; at += 16 * SET_THREADS)
      if (at / 4096 < blocks) cp_async_16(address(to.codes) + at + 16 * thread, codes + at);
    if (thread < blocks * WORDS * 8)
      cp_async_16(address(to.scales) + 16 * thread, p.group_scales + u64(block) * (WORDS * 128) + 16 * thread);
    const int row = thread / 8, piece = thread % 8, column = first_column(step) + 16 * piece;
    const bool inside = column < p.k;
    const u32 place = address(to.tokens) + row * 128 + (piece ^ row % 8) * 16;
#pragma unroll
    for (int i = 0; i < PASSES; ++i)
      cp_async_16_if(i * AT_ONCE + row < rows, place + i * AT_ONCE * 128, p.x + (inside ? column : 0), sources[i],
                     inside ? 16 : 0);
  }

  // One step's copies, as one group for `cp_async_wait`.
  INLINE void fetch(u32 stage) {
    if (step == 0) begin_tile();
    if (SPLIT_K == 1 || first_column(step) < p.k) copy(shared->stages[stage][own_set()]);
    cp_async_commit();
    block += SPLIT_K * p.weight_blocks_n;
    if (++step == count_steps(p)) step = 0;
  }
};
