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
  int rows, tile_rows, columns, outputs, blocks, x_stride, out_stride, row_scale_stride, out_scale_stride;
  int band;               // tiles that take each column together, and so share its weights in L2
  int tiles_are_settled;  // they were written before the preceding kernel, so weights can be fetched during it
  int weights_read_once;
};

constexpr int WARPS = 4 * WARP_GROUPS, BLOCKS = WARP_GROUPS * SLABS, THREADS = 32 * (WARPS + 1 + GATHER_WARPS);
constexpr int GROUPS = 128 / GROUP;              // in one stage
constexpr int OCTETS = GATED ? SLABS : 2 * SLABS;  // of output channels, for each warp
constexpr int OCTET_BYTES = 256 + 128 / OCTETS;  // 16 tokens, padded so that reading across octets hits all banks
constexpr bool MOVES_REGISTERS = WARP_GROUPS == 2 && GATHER_WARPS == 3 && RESIDENT == 1;

struct Shared {
  char tokens[STAGES][TOKENS * 128];
  char codes[STAGES][BLOCKS * 4096];
  int scales[STAGES][BLOCKS][GROUPS][32];
  char transposed[WARPS][OCTETS * OCTET_BYTES];
  float row_scales[WARPS][TOKENS];
  u64 filled[STAGES], emptied[STAGES];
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

// Calls `run` for each of this thread block's pieces of work, and looks the next one up meanwhile.
template <class Run>
INLINE void for_each_work(const Problem& p, Run run) {
  const u32 tiles = p.tiles ? __ldcg(&p.tiles->x) : (p.rows + p.tile_rows - 1) / p.tile_rows;
  const u32 across = (p.blocks + BLOCKS - 1) / BLOCKS, total = tiles * across;
  const auto find = [&](u32 index) -> Work {
    const u32 start = index / (p.band * across) * p.band, height = min(p.band, tiles - start);
    const u32 within = index - start * across;
    const int tile = start + within % height, block = within / height * BLOCKS;
    if (!p.tiles) return {0, tile * p.tile_rows, min(p.tile_rows, p.rows - tile * p.tile_rows), block};
    const int4 entry = __ldcg(p.tiles + 1 + tile);
    return {entry.x, entry.y, entry.z, block};
  };
  u32 index = blockIdx.x;
  if (index >= total) return;
  for (Work next = find(index); index < total;) {
    const Work work = next;
    if ((index += gridDim.x) < total) next = find(index);
    run(work);
  }
}

// One thread's job. Blocks past the last repeat it, and their outputs are dropped.
INLINE void stream_weights(const Problem& p, Ring ring, int steps) {
  const u64 policy = cache_policy(p.weights_read_once);
  for_each_work(p, [&](const Work& work) {
    const i64 first = (i64(work.expert) * p.blocks + work.block) * steps;
#pragma unroll 1
    for (int step = 0; step < steps; ++step, ring.advance()) {
      barrier_wait(ring.emptied(), ring.lap ^ 1);
      barrier_expect(ring.filled(), BLOCKS * (4096 + GROUPS * 128));
#pragma unroll
      for (int b = 0; b < BLOCKS; ++b) {
        const i64 block = first + (min(b, p.blocks - 1 - work.block) * steps + step);
        copy_bulk(ring.address(shared->codes[ring.stage] + b * 4096), p.values + block * 4096, 4096, ring.filled(), policy);
        copy_bulk(ring.address(shared->scales[ring.stage][b]), p.group_scales + block * (GROUPS * 128), GROUPS * 128,
                  ring.filled(), policy);
      }
    }
  });
}

// Eight threads copy a row's 128 bytes. Rows past the tile's last keep stale bytes, which reach no stored output.
INLINE void gather_tokens(const Problem& p, Ring ring, int steps, int thread) {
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
    const int left = work.rows - row;
#pragma unroll 1
    for (int step = 0; step < steps; ++step, ring.advance()) {
      const int column = step * 128 + piece * 16;
      const bool inside = column < p.columns;
      const char* from = p.x + (inside ? column : 0);
      const u32 to = ring.address(shared->tokens[ring.stage]);
      barrier_wait(ring.emptied(), ring.lap ^ 1);
#pragma unroll
      for (int i = 0; i < PASSES; ++i)
        if (i * AT_ONCE < left)
          copy_16(to + places[i % 2] + i * AT_ONCE * 128, from, sources[i], p.x_stride, inside ? 16 : 0);
      barrier_arrive_after_copies(ring.filled());
    }
  });
  await_copies();
}

// A warp owns SLABS slabs of 16 consecutive weight rows; a thread, rows lane / 4 and 8 more.
using Sums = Sum[SLABS][TOKENS / 2];

template <int LOW, int HIGH>
INLINE void issue(Sum* sums, int rows, const u32* first, const u32* second, u64 tokens) {
  constexpr int MIDDLE = (LOW + HIGH) / 32 * 16;
  if constexpr (LOW == HIGH) {
    mma_begin();
    mma<LOW>(sums, first, tokens);
    mma<LOW>(sums, second, tokens + 4);
    mma_commit();
  } else if (rows <= MIDDLE) {
    issue<LOW, MIDDLE>(sums, rows, first, second, tokens);
  } else {
    issue<MIDDLE + 16, HIGH>(sums, rows, first, second, tokens);
  }
}

// The inner loop, in the narrowest variant that holds the tile's rows.
template <int WIDTH>
INLINE void multiply(Sums& sums, int rows, Ring& ring, int steps, int warp, int lane) {
  if constexpr (MODE && WIDTH > 16)
    if (rows <= WIDTH - 16) return multiply<WIDTH - 16>(sums, rows, ring, steps, warp, lane);
  const auto pin_sums = [&] {
#pragma unroll
    for (int i = 0; i < SLABS * WIDTH / 2; ++i) pin(sums[i / (WIDTH / 2)][i % (WIDTH / 2)]);
  };
  pin_sums();
  const int block = warp * SLABS / 4, slab = warp * SLABS % 4;
  const u32 place = block * 4096 + lane / 16 * 1024 + (slab * 16 + lane % 16) * 16;
  u32 in_use = 0;
#pragma unroll 1
  for (int step = 0; step < steps; ++step, ring.advance()) {
    barrier_wait(ring.filled(), ring.lap);
    const u64 tokens = swizzled_operand(ring.address(shared->tokens[ring.stage]));
    u32 codes[SLABS][2][4];
    int words[SLABS][GROUPS];
#pragma unroll
    for (int s = 0; s < SLABS; ++s) {
#pragma unroll
      for (int g = 0; g < GROUPS; ++g)
        words[s][g] = load_word(ring.address(&shared->scales[ring.stage][block][g][(slab + s) * 8 + lane / 4]));
#pragma unroll
      for (int h = 0; h < 2; ++h)
        load_matrices(codes[s][h], ring.address(shared->codes[ring.stage]) + place + s * 256 + h * 2048);
    }
#pragma unroll
    for (int unit = 0; unit < 2 * SLABS; ++unit) {  // columns 32 h to 32 h + 31, and the same 64 further on
      const int s = unit / 2, h = unit % 2, early = words[s][32 * h / GROUP], late = words[s][(64 + 32 * h) / GROUP];
      u32 first[4], second[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        first[i] = Folder(i % 2 ? early >> 16 : short(early)).half<0>(codes[s][h][i]);
        second[i] = Folder(i % 2 ? late >> 16 : short(late)).half<1>(codes[s][h][i]);
      }
      issue<MODE ? WIDTH : 16, WIDTH>(sums[s], rows, first, second, tokens + 2 * h);
      mma_wait<1>();
      if (MODE != 1 && unit == 0) barrier_arrive_if(lane == 0 && step > 0, in_use);
    }
    in_use = ring.emptied();
    if (MODE == 1) { mma_wait<0>(); barrier_arrive_if(lane == 0, in_use); }
  }
  mma_wait<0>();
  pin_sums();
  if (MODE != 1) barrier_arrive_if(lane == 0, in_use);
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
  constexpr int PIECES = 16 * OCTETS, BYTES = QUANTIZED ? 1 : 2;
  const int first = (work.block * 4 + warp * SLABS) * (GATED ? 8 : 16), channel = first + lane % OCTETS * 8;
  float bias[2 * SLABS] = {};
  if (!GATED && p.bias)
#pragma unroll
    for (int o = 0; o < OCTETS; ++o) bias[o] = widen<BF16>(p.bias[min(first + o * 8 + lane / 4, p.outputs - 1)]);
  const float factor = QUANTIZED ? 1.0f / p.out_scales[work.expert * p.out_scale_stride] : 0;
  const i64 pitch = i64(p.out_stride) * BYTES;
  char* to = p.out + (work.first + lane / OCTETS) * pitch + channel * BYTES;
  const int left = channel < p.outputs ? work.rows - lane / OCTETS : 0;
  char* const turned = shared->transposed[warp];
  await_copies();
  __syncwarp();
#pragma unroll
  for (int token = 0; token < TOKENS; token += 16) {
    if (token >= work.rows) break;
    u32 pairs[OCTETS][2];
#pragma unroll
    for (int t = 0; t < 2; ++t) {
      const float2 row = *reinterpret_cast<const float2*>(&shared->row_scales[warp][token + 8 * t + lane % 4 * 2]);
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
#pragma unroll
    for (int o = 0; o < OCTETS; ++o)
      store_transposed(address(turned) + o * OCTET_BYTES + lane % 16 * 16, pairs[o][0], pairs[o][1]);
    __syncwarp();
#pragma unroll
    for (int piece = 0; piece < PIECES; piece += 32) {
      const int t = piece / OCTETS;
      const uint4 v = *reinterpret_cast<const uint4*>(turned + lane % OCTETS * OCTET_BYTES + (t + lane / OCTETS) % 16 * 16);
      if (piece + lane < PIECES && token + t < left) {
        if constexpr (QUANTIZED)
          *reinterpret_cast<uint2*>(to) = {quantize_four(v.x, v.y, factor), quantize_four(v.z, v.w, factor)};
        else
          *reinterpret_cast<uint4*>(to) = v;
      }
      to += min(32 / OCTETS, 16) * pitch;
    }
    __syncwarp();
  }
}

INLINE void consume(const Problem& p, Ring ring, int steps, int warp, int lane) {
  bool late = STAGGER && warp >= 4;
  for_each_work(p, [&](Work work) {
    work.rows = __shfl_sync(~0u, work.rows, 0);  // tells the compiler that the warp stays together
#pragma unroll 1
    for (int r = lane; r < work.rows; r += 32)
      copy_4(address(&shared->row_scales[warp][r]), p.row_scales + (work.first + r) * p.row_scale_stride);
    const int slab = min(work.block * 4 + warp * SLABS, p.blocks * 4 - SLABS);
    const float* channel = p.channel_scales + (i64(work.expert) * p.blocks * 4 + slab) * 16 + lane / 4;
    float scales[SLABS][2];
#pragma unroll
    for (int i = 0; i < 2 * SLABS; ++i) scales[i / 2][i % 2] = channel[8 * i];
    if (late) {  // out of step, one warp group multiplies while the other finishes a tile
      barrier_wait(ring.filled(), 0);
      for (const u32 start = clock(); int(u32(clock()) - start) < STAGGER;) {}
      __syncwarp();
      late = false;
    }
    Sums sums = {};
    multiply<TOKENS>(sums, work.rows, ring, steps, warp, lane);
    finish(p, work, sums, scales, warp, lane);
  });
}

extern "C" __global__ __launch_bounds__(THREADS, RESIDENT) void gemm(const __grid_constant__ Problem p) {
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), lane = threadIdx.x % 32, steps = (p.columns + 127) / 128;
  if (threadIdx.x < STAGES) {
    if (address(shared) % 1024) __trap();
    barrier_init(address(&shared->filled[threadIdx.x]), 1 + 32 * GATHER_WARPS);
    barrier_init(address(&shared->emptied[threadIdx.x]), WARPS);
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  }
  __syncthreads();
  const Ring ring;
  __builtin_assume(steps > 0);
  if (warp >= WARPS) {
    if constexpr (MOVES_REGISTERS) asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    if (warp > WARPS || !p.tiles_are_settled) await_predecessor();
    if (warp > WARPS) gather_tokens(p, ring, steps, threadIdx.x - 32 * (WARPS + 1));
    else if (lane == 0) stream_weights(p, ring, steps);
  } else {
    if constexpr (MOVES_REGISTERS) asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    await_predecessor();
    consume(p, ring, steps, warp, lane);
  }
}
