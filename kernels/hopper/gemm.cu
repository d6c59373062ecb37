// out[r] = epilogue(x[sources[r]] @ weight[expert of r].T) * row_scales[r], on Hopper's asynchronous tensor cores.
//
// Weights are the MMA's register operand and tokens its shared-memory operand, so a tile is as many tokens
// wide as it really has, in steps of 16. One warp streams weights into a ring of stages, others gather token
// rows into it, and each warp group unpacks its next operands while its last are being multiplied.
//
// gemm.py defines FP8, BF16, GROUP, GATED, QUANTIZED (write 8 bits with a static scale), the fields of
// `tiles.HopperTile` in capitals, SHARED_BYTES, and `mma` for every width.

#include "ptx.cuh"
#include "mma.cuh"
#include "unpack.cuh"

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
  int weights_read_once;
  int early_blocks;       // of each expert, to fetch into L2 while the sort is still running
  int experts;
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

INLINE u32 address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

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

// Where the weight ends within a tile, the stage keeps stale bytes, which reach no stored output.
INLINE void stream_weights(const Problem& p, Ring ring, Steps steps) {
  constexpr u32 SCALE_BYTES = GROUPS * 128;
  const u64 policy = cache_policy(p.weights_read_once);
  for_each_work(p, [&](const Work& work) {
    const u32 count = min(BLOCKS, p.blocks - work.block);
    const float* channel_scales = p.channel_scales + (i64(work.expert) * p.blocks + work.block) * 64;
    u64 block = (u64(work.expert) * steps.all + steps.first) * p.blocks + work.block;
#pragma unroll 1
    for (int step = 0; step < steps.count; ++step, block += p.blocks, ring.advance()) {
      barrier_wait(ring.emptied(), ring.lap ^ 1);
      if (elect_one()) {
        barrier_expect(ring.filled(), count * (4096 + SCALE_BYTES + (step ? 0 : 256)));
        if (step == 0)
          copy_bulk(ring.address(shared->channel_scales[ring.stage]), channel_scales, count * 256, ring.filled(), policy);
        copy_bulk(ring.address(shared->codes[ring.stage]), p.values + block * 4096, count * 4096, ring.filled(), policy);
        copy_bulk(ring.address(shared->scales[ring.stage]), p.group_scales + block * SCALE_BYTES, count * SCALE_BYTES,
                  ring.filled(), policy);
      }
    }
  });
}

// Memory is idle until the sort has ended. If most experts will be visited, any of their weights are worth fetching.
INLINE void fetch_early(const Problem& p, Steps steps) {
  const u32 pieces = p.experts * p.early_blocks;
  for (u32 i = blockIdx.x; i < pieces; i += gridDim.x)
    if (elect_one()) prefetch_bulk(p.values + (u64(i % p.experts) * steps.all * p.blocks + i / p.experts) * 4096, 4096);
}

// Eight threads copy a row's 128 bytes. Rows past the tile's last keep stale bytes, which reach no stored output.
INLINE void gather_tokens(const Problem& p, Ring ring, Steps steps, int thread) {
  constexpr int AT_ONCE = 4 * GATHER_WARPS, PASSES = (TOKENS + AT_ONCE - 1) / AT_ONCE;
  static_assert(2 * AT_ONCE % 8 == 0, "the swizzle must repeat every second pass");
  const int row = thread / 8, piece = thread % 8;
  const u32 places[2] = {u32(row * 128 + (piece ^ row % 8) * 16), u32(row * 128 + (piece ^ (row + AT_ONCE) % 8) * 16)};
  for_each_work(p, [&](const Work& work) {
    u32 sources[PASSES];
#pragma unroll
    for (int i = 0; i < PASSES; ++i) {
      const int r = work.first + min(i * AT_ONCE + row, work.rows - 1);
      sources[i] = p.sources ? __ldcg(p.sources + r) : r;
    }
    barrier_wait(ring.emptied(), ring.lap ^ 1);
#pragma unroll 1
    for (int r = thread; r < work.rows; r += 32 * GATHER_WARPS)
      copy_4(ring.address(shared->new_row_scales[ring.stage] + r), p.row_scales + (work.first + r) * p.row_scale_stride);
#pragma unroll
    for (u32& source : sources) source *= p.x_stride / 16;
    const int left = work.rows - row;
#pragma unroll 1
    for (int step = 0; step < steps.count; ++step, ring.advance()) {
      const int column = (steps.first + step) * 128 + piece * 16;
      const bool inside = column < p.columns;
      const char* from = p.x + (inside ? column : 0);
      const u32 to = ring.address(shared->tokens[ring.stage]);
      barrier_wait(ring.emptied(), ring.lap ^ 1);
#pragma unroll
      for (int i = 0; i < PASSES; ++i)
        copy_16_if(i * AT_ONCE < left, to + places[i % 2] + i * AT_ONCE * 128, from, sources[i], inside ? 16 : 0);
      barrier_arrive_after_copies(ring.filled());
    }
  });
  await_copies();
}

// A warp owns SLABS slabs of 16 consecutive weight rows; a thread, rows lane / 4 and 8 more.
using Sums = Sum[SLABS][TOKENS / 2];

// A stage is unpacked in units: columns 32 h to 32 h + 31 of one slab, and the same 64 further on.
struct Unpacker {
  static constexpr int UNITS = 2 * SLABS, HALVES = GROUP == 128 ? 1 : 2;
  u32 code_place, word_place;
  u32 codes[UNITS][4];
  int words[SLABS][GROUPS];
  Folder folders[HALVES][2];
  u32 operands[2][8];  // one is filled while the tensor core reads the other

  INLINE Unpacker(int warp, int lane) {
    const int block = warp * SLABS / 4, slab = warp * SLABS % 4;
    code_place = block * 4096 + lane / 16 * 1024 + (slab * 16 + lane % 16) * 16;
    word_place = (block * GROUPS * 32 + slab * 8 + lane / 4) * 4;
  }

  INLINE void load(const Ring& ring, int unit) {
    const int s = unit / 2, h = unit % 2;
#pragma unroll
    for (int g = 0; g < GROUPS; ++g)
      if (h == (GROUP == 32 ? g % 2 : 0))
        words[s][g] = load_word(ring.address(shared->scales[ring.stage]) + word_place + g * 128 + s * 32);
    load_matrices(codes[unit], ring.address(shared->codes[ring.stage]) + code_place + s * 256 + h * 2048);
  }

  INLINE void unpack(int unit) {
    const int s = unit / 2, h = unit % 2;
#pragma unroll
    for (int i = 0; i < 2 * HALVES; ++i)
      if (h == 0 || GROUP == 32) folders[i / 2][i % 2] = Folder(words[s][(i / 2 * 64 + 32 * h) / GROUP], i % 2);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      operands[h][i] = folders[0][i % 2].half<0>(codes[unit][i]);
      operands[h][4 + i] = folders[HALVES - 1][i % 2].half<1>(codes[unit][i]);
    }
  }
};

// The inner loop, for WIDTH tokens. While a unit is multiplied, the next is unpacked and the one after is loaded.
// The last step's loads come from a stale stage, and are dropped.
template <int WIDTH>
INLINE void multiply(Sums& sums, Unpacker& weights, Ring& ring, int steps) {
  constexpr int UNITS = Unpacker::UNITS;
  const auto pin_sums = [&] {
#pragma unroll
    for (int i = 0; i < SLABS * WIDTH / 2; ++i) pin(sums[i / (WIDTH / 2)][i % (WIDTH / 2)]);
  };
  const bool reports = threadIdx.x % 32 == 0;
  u32 in_use = 0;
  pin_sums();
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    const Ring now = ring;
    const u64 tokens = swizzled_operand(now.address(shared->tokens[now.stage]));
    ring.advance();
    const bool ready = barrier_passed(ring.filled(), ring.lap) || step + 1 == steps;
#pragma unroll
    for (int unit = 0; unit < UNITS; ++unit) {
      const int s = unit / 2, h = unit % 2;
      mma_begin();
      mma<WIDTH>(sums[s], weights.operands[h], tokens + 2 * h, h > 0 || step > 0);
      mma<WIDTH>(sums[s], weights.operands[h] + 4, tokens + 2 * h + 4, true);
      mma_commit();
      if (unit + 2 == UNITS) barrier_wait_unless(ready, ring.filled(), ring.lap);
      weights.load(unit + 2 < UNITS ? now : ring, (unit + 2) % UNITS);
      mma_wait<1>();
      if (!DRAINS && unit == 0) barrier_arrive_if(reports && step > 0, in_use);
      if (unit + 1 < UNITS) weights.unpack(unit + 1);
      else if (step + 1 < steps) weights.unpack(0), keep_here(weights.operands[0]);
    }
    in_use = now.emptied();
    if constexpr (DRAINS) mma_wait<0>(), barrier_arrive_if(reports, in_use);
  }
  if constexpr (!DRAINS) mma_wait<0>(), barrier_arrive_if(reports, in_use);
  pin_sums();
}

// Takes the narrowest width from LOW to HIGH that holds the rows.
template <int LOW, int HIGH>
INLINE void multiply_rows(int rows, Sums& sums, Unpacker& weights, Ring& ring, int steps) {
  constexpr int MIDDLE = (LOW + HIGH) / 32 * 16;
  if constexpr (LOW == HIGH) multiply<LOW>(sums, weights, ring, steps);
  else if (rows <= MIDDLE) multiply_rows<LOW, MIDDLE>(rows, sums, weights, ring, steps);
  else multiply_rows<MIDDLE + 16, HIGH>(rows, sums, weights, ring, steps);
}

INLINE float gated_silu(float gate, float up) {
  float decay, share;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(decay) : "f"(gate * -1.4426950408889634f));
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(share) : "f"(1.0f + decay));
  return gate * share * up;
}

// Four 16-bit values, times `factor`, as four bytes.
INLINE u32 quantize_four(u32 low, u32 high, float factor) {
  const float v[4] = {widen<BF16>(low) * factor, widen<BF16>(low >> 16) * factor, widen<BF16>(high) * factor,
                      widen<BF16>(high >> 16) * factor};
  u32 bytes = 0;
  if constexpr (FP8) {
    asm("{ .reg .b16 a, b; cvt.rn.satfinite.e4m3x2.f32 a, %2, %1; cvt.rn.satfinite.e4m3x2.f32 b, %4, %3;"
        "mov.b32 %0, {a, b}; }" : "=r"(bytes) : "f"(v[0]), "f"(v[1]), "f"(v[2]), "f"(v[3]));
  } else {
#pragma unroll
    for (int i = 0; i < 4; ++i) bytes |= (__float2int_rn(fminf(fmaxf(v[i], -127.0f), 127.0f)) & 255) << 8 * i;
  }
  return bytes;
}

// Scales the sums, then turns each 16 tokens round in shared memory, so that a thread stores 8 adjacent channels.
INLINE void finish(const Problem& p, const Work& work, Sums& sums, const float (&scales)[SLABS][2], int warp, int lane) {
  constexpr int PASSES = OCTETS == 4 ? 2 : 1, BYTES = QUANTIZED ? 1 : 2;
  const int first = (work.block * 4 + warp * SLABS) * (GATED ? 8 : 16), channel = first + lane % OCTETS * 8;
  float bias[2 * SLABS] = {};
  if (!GATED && p.bias)
#pragma unroll
    for (int o = 0; o < OCTETS; ++o) bias[o] = widen<BF16>(p.bias[min(first + o * 8 + lane / 4, p.outputs - 1)]);
  const float factor = QUANTIZED ? 1.0f / p.out_scales[work.expert * p.out_scale_stride] : 0;
  const i64 pitch = i64(p.out_stride) * BYTES;
  char* to = p.out + (work.first + lane / OCTETS) * pitch + channel * BYTES;
  int left = channel < p.outputs && lane / OCTETS < 16 ? work.rows - lane / OCTETS : 0;
  char* const turned = shared->transposed[warp];
  uint4 pieces[PASSES];
  const auto store = [&] {  // called a turn late, so that no instruction waits for shared memory
#pragma unroll
    for (const uint4& v : pieces) {
      if (left > 0) {
        if constexpr (QUANTIZED)
          *reinterpret_cast<uint2*>(to) = {quantize_four(v.x, v.y, factor), quantize_four(v.z, v.w, factor)};
        else
          *reinterpret_cast<uint4*>(to) = v;
      }
      to += 16 / PASSES * pitch, left -= 16 / PASSES;
    }
  };
  const float2* row_scales = reinterpret_cast<const float2*>(shared->row_scales[warp]) + lane % 4;
  float2 rows[2] = {row_scales[0], row_scales[4]};
#pragma unroll
  for (int token = 0; token < TOKENS; token += 16) {
    if (token && token >= work.rows) break;
    u32 pairs[OCTETS][2];
#pragma unroll
    for (int t = 0; t < 2; ++t) {
      const float2 row = rows[t];
      if (token + 16 < TOKENS) rows[t] = row_scales[token / 2 + 8 + 4 * t];
#pragma unroll
      for (int s = 0; s < SLABS; ++s) {
        float y[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const float scaled = float(sums[s][token / 2 + 4 * t + i]) * scales[s][i / 2];
          y[i] = fmaf(scaled, i % 2 ? row.y : row.x, bias[2 * s + i / 2]);
        }
        if constexpr (GATED) {
          pairs[s][t] = narrow_pair<BF16>(gated_silu(y[0], y[2]), gated_silu(y[1], y[3]));
        } else {
          pairs[2 * s][t] = narrow_pair<BF16>(y[0], y[1]);
          pairs[2 * s + 1][t] = narrow_pair<BF16>(y[2], y[3]);
        }
      }
    }
    if (token) store();
    __syncwarp();
#pragma unroll
    for (int o = 0; o < OCTETS; ++o)
      store_transposed(address(turned) + o * OCTET_BYTES + lane % 16 * 16, pairs[o][0], pairs[o][1]);
    __syncwarp();
#pragma unroll
    for (int i = 0; i < PASSES; ++i)
      pieces[i] = *reinterpret_cast<const uint4*>(turned + lane % OCTETS * OCTET_BYTES + (8 * i + lane / OCTETS % 16) * 16);
  }
  store();
  __syncwarp();
}

// With K split over a cluster, its first block adds the others' sums to its own, in order. True in that block.
INLINE bool join(Sums& sums) {
  constexpr int QUADS = SLABS * TOKENS / 8;
  Sum* const flat = sums[0];
  if (const int rank = blockIdx.x % SPLIT) {
#pragma unroll
    for (int i = 0; i < QUADS; ++i)
      send_to_first(address(&shared->partial[((rank - 1) * QUADS + i) * 32 * WARPS + threadIdx.x]), flat + 4 * i, address(&shared->joined));
    return false;
  }
  barrier_wait(address(&shared->joined), 0);
#pragma unroll
  for (int i = 0; i < (SPLIT - 1) * QUADS; ++i) {
    const Quad other = shared->partial[i * 32 * WARPS + threadIdx.x];
#pragma unroll
    for (int j = 0; j < 4; ++j) flat[i % QUADS * 4 + j] += other.sums[j];
  }
  return true;
}

INLINE void consume(const Problem& p, Ring ring, int steps) {
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
  Sums sums = {};
  for_each_work(p, [&](const Work& work) {
    Unpacker weights(warp, lane);
    barrier_wait(ring.filled(), ring.lap);
    weights.load(ring, 0), weights.load(ring, 1);
    float scales[SLABS][2];
#pragma unroll
    for (int i = 0; i < 2 * SLABS; ++i)
      scales[i / 2][i % 2] = shared->channel_scales[ring.stage][warp * SLABS * 16 + 8 * i + lane / 4];
#pragma unroll
    for (int i = 0; i < TOKENS; i += 32)
      if (i + lane < TOKENS) shared->row_scales[warp][i + lane] = shared->new_row_scales[ring.stage][i + lane];
    __syncwarp();
    weights.unpack(0);
    multiply_rows<16, TOKENS>(work.rows, sums, weights, ring, steps);
    if (SPLIT == 1 || join(sums)) finish(p, work, sums, scales, warp, lane);
  });
}

extern "C" __global__
#if SPLIT > 1
__cluster_dims__(SPLIT, 1, 1)
#endif
__launch_bounds__(THREADS, RESIDENT) void gemm(const __grid_constant__ Problem p) {
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  const Steps steps(p);
  if (threadIdx.x < STAGES) {
    if (address(shared) % 1024) __trap();
    barrier_init(address(&shared->filled[threadIdx.x]), 1 + 32 * GATHER_WARPS);
    barrier_init(address(&shared->emptied[threadIdx.x]), WARPS);
    if (SPLIT > 1 && threadIdx.x == 0) {
      barrier_init(address(&shared->joined), 1);
      barrier_expect(address(&shared->joined), PARTIAL_QUADS * sizeof(Quad));
    }
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  }
  if constexpr (SPLIT > 1) asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
  else __syncthreads();
  if (warp >= WARPS) {
    if constexpr (MOVES_REGISTERS) asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    if (warp == WARPS) fetch_early(p, steps);
    if (warp > WARPS || !p.tiles_are_settled) await_predecessor();
    if (warp > WARPS) gather_tokens(p, Ring{}, steps, threadIdx.x - 32 * (WARPS + 1));
    else stream_weights(p, Ring{}, steps), release_successor();  // any sooner, it would compete for memory
  } else {
    if constexpr (MOVES_REGISTERS) asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    await_predecessor();
    consume(p, Ring{}, steps.count);
  }
}
