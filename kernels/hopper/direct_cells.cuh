// The products of direct.cu. A cell is a slab of 16 weight rows by one step of 128 columns, and is one warp's job.
// A unit is one slab of one choice's expert. A block has a warp for each choice, times `abreast` slabs, times `ways`
// among which the steps are dealt out.

struct Problem {
  const char* logits;   // null: `ids` and `weights` are given
  const bool* padding;  // rows that get no expert; may be null
  const int* ids;       // the low word of each, if they are 64 bits wide
  const float* weights;
  const int* expert_map;    // may be null
  const char* x;            // `x_stride` bytes for each token
  const float* row_scales;  // of the gate/up kernel's tokens, or the down kernel's experts; null: taken from each row
  const char* values;
  const char* group_scales;
  const float* channel_scales;
  unsigned short* out;
  int choices, logit_stride, renormalize, id_stride, mapped, experts;
  int x_stride, scale_stride, is_quantized, out_stride;
  int owners;  // slots or tokens, among which the thread blocks are dealt out
  u32 abreast, ways, most_slabs;
  static constexpr int top_k = TOP_K;
};

constexpr u32 ROWS = GATED ? 1 : TOP_K, STEPS = (COLUMNS + 127) / 128, BLOCKS = (SLABS + 3) / 4;
constexpr int GROUPS = 128 / GROUP, CELL_BYTES = 1024 + 32 * GROUPS;

#if FP8
using Sum = float;
#define MMA "f32.e4m3.e4m3.f32"
#define SUM "+f"
#else
using Sum = int;
#define MMA "s32.s8.s8.s32"
#define SUM "+r"
#endif

// All eight columns of the MMA hold the same token.
INLINE void mma(Sum (&d)[4], const u32 (&a)[4], const u32* b) {
  asm("mma.sync.aligned.m16n8k32.row.col." MMA " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : SUM(d[0]), SUM(d[1]), SUM(d[2]), SUM(d[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

// Then come the channel scales of each unit, its sums for each way, and each warp's ring of cells.
struct alignas(128) Shared {
  int experts[32];
  float factors[32];  // the token's scale, or each choice's weight
  u32 largest[32];
  char inputs[ROWS * 128 * STEPS];
};
extern __shared__ Shared shared[];

// The same value, which the compiler must then keep in a register and cannot work out again in a loop.
INLINE u32 kept(u32 value) { return __shfl_sync(~0u, value, threadIdx.x % 32); }

// This thread block's slabs, and this warp's place among them.
struct Share {
  const Problem& p;
  u32 owner, first, slabs, choice, slab, way, thread;  // the last among its choice's

  INLINE Share(const Problem& p) : p(p), owner(blockIdx.x % p.owners) {
    const u32 part = blockIdx.x / p.owners, parts = (gridDim.x - owner + p.owners - 1) / p.owners;
    first = part * SLABS / parts, slabs = (part + 1) * SLABS / parts - first;
    const u32 warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
    choice = warp % ROWS, slab = warp / ROWS % p.abreast, way = warp / ROWS / p.abreast;
    thread = warp / ROWS * 32 + threadIdx.x % 32;
  }

  INLINE char* inputs() const { return shared->inputs; }
  INLINE float* channel_scales() const { return reinterpret_cast<float*>(shared + 1); }
  INLINE Sum* sums(u32 unit) const {
    return reinterpret_cast<Sum*>(channel_scales() + 16 * ROWS * p.most_slabs) + 16 * p.ways * unit;
  }
  INLINE u32 ring() const { return address(sums(ROWS * p.most_slabs)) + threadIdx.x / 32 * DEPTH * CELL_BYTES; }

  // The same float steps as in epilogue.cuh.
  INLINE float product(u32 unit, u32 row, float scale) const {
    Sum sum = 0;
#pragma unroll 2
    for (int i = 0; i < p.ways; ++i) sum += sums(unit)[16 * i + row];
    return fmaf(float(sum) * channel_scales()[16 * unit + row], scale, 0.0f);
  }
};

// One warp's cells.
struct Cells {
  const Problem& p;
  const Share& share;
  const char *values, *scales;
  u32 lane = kept(threadIdx.x % 32), ring, to_word, steps;  // for each slab
  u32 first_block, end, next_slab, steps_left = 0;

  INLINE Cells(const Problem& p, const Share& share)
      : p(p), share(share), ring(kept(share.ring() + 16 * lane)), to_word(kept(1024 + lane / 4 * 4 - 16 * lane)),
        steps(kept((STEPS - share.way + p.ways - 1) / p.ways)), next_slab(share.first + share.slab) {}

  INLINE void start(int expert) {
    first_block = (expert * STEPS + share.way) * BLOCKS, end = expert < 0 ? 0 : share.first + share.slabs;
    seek();
#pragma unroll 1
    for (int i = 0; i < DEPTH; ++i) fetch(ring + i * CELL_BYTES);
    const float* const from = p.channel_scales + i64(expert) * BLOCKS * 64 + 16 * share.first;
#pragma unroll 1
    for (u32 i = share.thread; share.first + i / 4 < end; i += blockDim.x / ROWS)
      copy_16_once(address(share.channel_scales() + 16 * (i / 4 * ROWS + share.choice) + i % 4 * 4), from + 4 * i);
  }

  // The down kernel starts as the last slabs are fetched. Sooner, its fetches would hold these up; later, two of its
  // blocks could land on a multiprocessor that has fallen idle.
  INLINE void seek() {
    if (next_slab < end) {
      const u64 block = first_block + next_slab / 4;
      values = p.values + block * 4096 + (next_slab % 4 * 256 + lane / 16 * 1024 + lane % 16 * 16);
      scales = p.group_scales + block * GROUPS * 128 + (next_slab % 4 * 32 + lane / 2 * 128 + lane % 2 * 16);
      steps_left = steps, next_slab += p.abreast;
      if (GATED && next_slab >= end) asm volatile("griddepcontrol.launch_dependents;");
    }
  }

  INLINE void fetch(u32 cell) {
    if (steps_left) {
      copy_16_once(cell, values), copy_16_once(cell + 512, values + 2048);
      if (lane < 2 * GROUPS) copy_16_once(cell + 1024, scales);
      values += u64(p.ways) * (BLOCKS * 4096), scales += u64(p.ways) * (BLOCKS * GROUPS * 128);
      if (--steps_left == 0) seek();
    }
    end_copies();
  }

  INLINE void multiply() {
    const u32 first_input = kept(address(share.inputs()) + (share.choice * STEPS + share.way) * 128 + lane / 8 * 16);
    u32 cell = ring, to = kept(address(share.sums(share.slab * ROWS + share.choice) + 16 * share.way + lane / 4));
#pragma unroll 1
    for (u32 slab = share.first + share.slab; slab < end; slab += p.abreast, to += 64 * ROWS * p.ways * p.abreast) {
      Sum sums[4] = {};
#pragma unroll 1
      for (u32 step = steps, input = first_input; step; --step, input += 128 * p.ways) {
        await_older_copies<DEPTH - 1>();
        __syncwarp();
        u32 codes[2][4], x[2][4];
        Folder folders[GROUPS][2];
#pragma unroll
        for (int g = 0; g < GROUPS; ++g) {
          const int words = load_word(cell + to_word + g * 32);
          folders[g][0] = Folder(words, false), folders[g][1] = Folder(words, true);
        }
#pragma unroll
        for (int i = 0; i < 2; ++i) load_matrices(codes[i], cell + i * 512), load_matrices(x[i], input + i * 64);
#pragma unroll
        for (int h = 0; h < 2; ++h) {
          u32 low[4], high[4];
#pragma unroll
          for (int i = 0; i < 4; ++i) {
            low[i] = folders[32 * h / GROUP][i % 2].half<0>(codes[h][i]);
            high[i] = folders[(64 + 32 * h) / GROUP][i % 2].half<1>(codes[h][i]);
          }
          mma(sums, low, x[0] + 2 * h), mma(sums, high, x[1] + 2 * h);
        }
        __syncwarp();
        fetch(cell);
        cell = cell == ring + (DEPTH - 1) * CELL_BYTES ? ring : cell + CELL_BYTES;
      }
      if (lane % 4 == 0) store_word(to, bits(sums[0])), store_word(to + 32, bits(sums[2]));
    }
    await_copies();
  }
};
