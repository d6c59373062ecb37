// The arguments of every generation's GEMM, a warp's share of a tile, and the order of its tiles.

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
  u32* claims;        // zero between launches; null: every tile has its thread block beforehand
  const char* next_values;  // the weight of the GEMM that follows, on the same tiles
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
  u32 next_expert_blocks;        // in each expert of `next_values`
  u32 next_prefetch_blocks;      // of those, for each thread block to fetch into L2 when it runs out of tiles
};

// A warp owns FRAGS_N fragments of 16 consecutive weight rows; a thread, rows lane / 4 and 8 more.
using Accumulators = Acc[FRAGS_N][TILE_M / 2];

constexpr int OCTETS = GATED ? FRAGS_N : 2 * FRAGS_N;  // of output channels, for each warp
constexpr int OCTET_BYTES = 256 + 128 / OCTETS;  // 16 tokens, padded so that reading across octets hits all banks

struct WorkTile {
  int expert, first, rows, block;
};

INLINE int4 look_up(const Params& p, int tile) {
  tile = min(tile, p.max_tiles - 1);
  if (p.tiles) return __ldcg(p.tiles + 1 + tile);
  return make_int4(0, tile * p.tile_m, min(p.tile_m, p.m - tile * p.tile_m), 0);
}

// Tile number `index` of `tiles` x `tiles_n`: its entry, and its place along N. Past the last, these mean nothing.
INLINE void place_tile(const Params& p, u32 index, u32 tiles, u32 tiles_n, int4& entry, u32& tile_n) {
  const u32 start = index / (p.group_m * tiles_n) * p.group_m, within = index - start * tiles_n;
  const u32 tile = start + within % p.group_m;
  tile_n = within / p.group_m;
  entry = look_up(p, tile);  // without waiting for the count, which only the last group needs
  if (const u32 height = tiles - start; height - 1 < p.group_m - 1)
    entry = look_up(p, start + within % height), tile_n = within / height;
}
