// The GEMVs of moe_decode.cu. A fragment is 16 weight rows, and a warp tile is one fragment by one step of 128 along K.
// A run is STAGES consecutive tiles of a fragment, or its last few. Each of a thread block's CHOICES has CHOICE_WARPS
// warps, which take turns at the runs of its expert. A unit is one fragment of one choice's expert.

struct Params {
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
  const unsigned short* bias;  // if BIASED: 16 * FRAGS_N for each expert, gates first
  const char *choice_bias, *expert_scales;
  const char* shared_x;  // the rest are the shared expert's, and contiguous
  const char* shared_values;
  const float* shared_scales;
  unsigned short* shared_out;
  const uint4 *gate, *gate_x;  // null: it has no gate
  int router_experts, logit_stride, renormalize, id_stride, map_size, experts;
  int x_stride, scale_stride, is_quantized, out_stride;
  int m;  // rows of `out`, slots or tokens, among which the thread blocks are dealt out
  u32 max_frags;
  u32 shared_offset;  // where its part of shared memory starts
  static constexpr int top_k = TOP_K;
};

constexpr u32 CHOICES = ACTIVATES ? 1 : TOP_K, THREADS = 32 * CHOICES * CHOICE_WARPS;
constexpr u32 STEPS = (K + 127) / 128, BLOCKS_N = (FRAGS_N + 3) / 4, RUNS = (STEPS + STAGES - 1) / STAGES;
constexpr int UNROLLED = FP8 ? 1 : STAGES;  // tiles. FP8 would spill registers
constexpr u32 OUTPUTS = GATED ? 8 : 16;  // of a fragment
constexpr u32 PARTS = FP8 ? RUNS : 1;    // of a sum. Floats must be added in a fixed order

// Then come the channel scales of each unit, and the parts of its sums.
struct alignas(128) Shared {
  int experts[32];
  float factors[32];  // each choice's weight
  u32 largest[32];
  char codes[THREADS / 32][STAGES][1024];
  char inputs[CHOICES * 128 * STEPS];
  int input_sums[CHOICES * STEPS][4][2];  // negated, over the two halves of each `Tile`
  char scales[THREADS / 32][STAGES * WORDS * 32];
};
static_assert(sizeof(Shared) == STRUCT_BYTES);
extern __shared__ Shared shared[];

// This thread block's fragments, and this warp's place among them.
struct Partition {
  const Params& p;
  u32 out_row, first, frags;  // the block computes fragments `first` to `first + frags - 1` of that row
  u32 choice, warp, thread;   // the last two count among those that have the same choice

  INLINE Partition(const Params& p) : p(p), choice(warp_number() % CHOICES), warp(warp_number() / CHOICES) {
    const u32 index = small_quotient(blockIdx.x, p.m);
    out_row = blockIdx.x - index * p.m;
    const u32 count = small_quotient(gridDim.x - out_row + p.m - 1, p.m);
    first = small_quotient(index * FRAGS_N, count), frags = small_quotient((index + 1) * FRAGS_N, count) - first;
    thread = 32 * warp + threadIdx.x % 32;
  }

  INLINE float* channel_scales() const { return reinterpret_cast<float*>(shared + 1); }
  INLINE Acc* sums(u32 unit) const {
    return reinterpret_cast<Acc*>(channel_scales() + 16 * CHOICES * p.max_frags) + 16 * PARTS * unit;
  }

  INLINE void clear_sums() const {
    if constexpr (!FP8)
#pragma unroll 1
      for (u32 i = threadIdx.x; i < 4 * CHOICES * frags; i += THREADS) reinterpret_cast<uint4*>(sums(0))[i] = {};
  }

  // Of the block's first output.
  INLINE const unsigned short* biases(int expert) const { return p.bias + expert * 16 * FRAGS_N + OUTPUTS * first; }

  // So that `scaled_sum` does not wait for memory.
  INLINE void prefetch_biases(int expert) const {
    if (BIASED && expert >= 0 && thread < frags) {
      prefetch(biases(expert) + OUTPUTS * thread);
      if (GATED) prefetch(biases(expert) + OUTPUTS * (FRAGS_N + thread));
    }
  }

  // The same float steps as in the GEMM's epilogue.
  INLINE float scaled_sum(u32 unit, u32 row, float scale, const unsigned short* bias) const {
    Acc sum = sums(unit)[row];
#pragma unroll 8
    for (int i = 1; i < PARTS; ++i) sum += sums(unit)[16 * i + row];
    return fmaf(float(sum) * channel_scales()[16 * unit + row], scale, BIASED ? widen<BF16>(*bias) : 0.0f);
  }
};

// For all threads, once they have written the inputs. The GEMV may then read them.
INLINE void share_inputs() {
  __syncthreads();
  if constexpr (NEEDS_INPUT_SUMS) {
#pragma unroll 1
    for (u32 i = threadIdx.x; i < CHOICES * STEPS * 8; i += THREADS)
      shared->input_sums[i / 8][i % 4][i / 4 % 2] = -sum_of_bytes(reinterpret_cast<const uint4*>(shared->inputs)[i]);
    __syncthreads();
  }
}

// One warp's runs. As it takes a tile from a stage, it refills that from its next run.
struct Gemv {
  const Params& p;
  const Partition& part;
  const u32 lane = threadIdx.x % 32, scales_tile = in_register(lane / 2 / WORDS);  // whose scales this thread copies
  const u32 to_codes = in_register(place(lane % 8, lane / 8));                     // see `cp_async_16_once`
  const u32 to_scales = in_register(address(shared->scales[threadIdx.x / 32]) + 16 * lane);
  const u32 codes = in_register(place(lane / 4, lane % 4)), piece = in_register(lane % 4 * 16);
  const u32 words = in_register(to_scales - 16 * lane + 32 * word_of(lane % 4 * 16) + lane / 4 * 4);
  const char *values, *scales;  // what this thread copies of the run that is being fetched
  u32 runs;

  // Where a stage has the piece of 16 bytes of one of the first eight rows, so that no reader meets a bank twice.
  static INLINE u32 place(u32 row, u32 piece) {
    return address(shared->codes[threadIdx.x / 32]) + 256 * piece + 16 * (row ^ 2 * piece);
  }

  // Where a run starts in an expert's codes or scales, of which a block has `block_bytes` and a fragment `bytes`.
  INLINE int offset(u32 run, u32 block_bytes, u32 bytes) const {
    const u32 frag = part.first + run / RUNS;
    return (run % RUNS * STAGES * BLOCKS_N + frag / 4) * block_bytes + frag % 4 * bytes;
  }
  INLINE int values_offset(u32 run) const { return offset(run, 4096, 256); }
  INLINE int scales_offset(u32 run) const { return offset(run, WORDS * 128, 32); }

  INLINE Gemv(const Params& p, const Partition& part) : p(p), part(part) {
    const u32 scale_row = scales_tile * BLOCKS_N * WORDS + lane / 2 % WORDS;
    values = opaque(p.values + (values_offset(part.warp) + lane / 8 * 1024 + lane % 8 * 16));
    scales = opaque(p.group_scales + (scales_offset(part.warp) + scale_row * 128 + lane % 2 * 16));
  }

  static INLINE bool has(u32 run, u32 tile) { return tile < STEPS - (RUNS - 1) * STAGES || run % RUNS != RUNS - 1; }

  INLINE void fetch(u32 run, u32 tile) const {
    const bool exists = run < runs && has(run, tile);
    const u32 to = UNROLLED == 1 ? in_register(to_codes + 1024 * tile) : to_codes + 1024 * tile;
#pragma unroll
    for (int byte = 0; byte < 256; byte += 128)
      cp_async_16_once_if(exists, to + byte, values + tile * BLOCKS_N * 4096 + byte);
    cp_async_16_once_if(exists && scales_tile == tile, to_scales, scales);
    cp_async_commit();
  }

  INLINE void start(int expert) {
    values = opaque(values + u64(u32(expert)) * (STEPS * BLOCKS_N * 4096));
    scales = opaque(scales + u64(u32(expert)) * (STEPS * BLOCKS_N * WORDS * 128));
    runs = expert < 0 ? 0 : part.frags * RUNS;
#pragma unroll
    for (int tile = 0; tile < STAGES; ++tile) fetch(part.warp, tile);
    part.prefetch_biases(expert);
    const float* const from = p.channel_scales + i64(expert) * BLOCKS_N * 64 + 16 * part.first;
#pragma unroll 1
    for (u32 i = part.thread; i < 4 * part.frags && expert >= 0; i += 32 * CHOICE_WARPS)
      cp_async_16(address(part.channel_scales() + 16 * (i / 4 * CHOICES + part.choice) + i % 4 * 4), from + 4 * i);
  }

  INLINE void multiply() {
    Dot dot;
#pragma unroll 1
    for (u32 run = part.warp; run < runs; run += CHOICE_WARPS) {
      const u32 next = run + CHOICE_WARPS, step = part.choice * STEPS + run % RUNS * STAGES;
      values = opaque(values + (values_offset(next) - values_offset(run)));
      scales = opaque(scales + (scales_offset(next) - scales_offset(run)));
      const u32 inputs = opaque(address(shared->inputs) + 128 * step + piece);
      const u32 input_sums = opaque(address(shared->input_sums) + 32 * step + piece / 2);
      dot.clear();
#pragma unroll UNROLLED
      for (int i = 0; i < STAGES; ++i) {
        cp_async_wait<STAGES - 1>();
        __syncwarp();
        // The down kernel starts just before the last runs are fetched. Sooner, its fetches would hold these up;
        // later, two of its blocks could land on a multiprocessor that has fallen idle.
        if (ACTIVATES && i == 0 && run + 3 * CHOICE_WARPS >= runs) pdl_launch_dependents();
        Tile tile;
        load_words(tile.codes[0], codes + 1024 * i), load_words(tile.codes[1], codes + 1024 * i + 128);
#pragma unroll
        for (int half = 0; half < HALF_WORDS; ++half)
          tile.words[half] = load_word(words + 32 * (i * WORDS + word_of(64 * half)));
        __syncwarp();
        fetch(next, i);
        if (has(run, i)) dot.add(tile, inputs + 128 * i, input_sums + 32 * i);
      }
      const u32 to = address(part.sums(run / RUNS * CHOICES + part.choice) + 16 * (run % RUNS % PARTS) + lane / 4);
      if (Dot::has_part())
#pragma unroll
        for (int row = 0; row < 2; ++row) (FP8 ? store_word : add_to_word)(to + 32 * row, bits(dot.part(row)));
    }
    if (ACTIVATES && part.warp >= runs) pdl_launch_dependents();
    cp_async_wait_all();
  }
};
