// The GEMVs of moe_decode.cu. A fragment is 16 weight rows, and a warp tile is one fragment by one step of 128 along K.
// A unit is one fragment of one choice's expert. A thread block has CHOICES x `warps_n` x `warps_k` warps: `warps_n`
// take turns at its fragments, and `warps_k` split K by taking turns at the steps.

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
  u32 warps_n, warps_k, max_frags;
  u32 shared_offset;  // where its part of shared memory starts
  static constexpr int top_k = TOP_K;
};

constexpr u32 CHOICES = ACTIVATES ? 1 : TOP_K, STEPS = (K + 127) / 128, BLOCKS_N = (FRAGS_N + 3) / 4;
constexpr u32 OUTPUTS = GATED ? 8 : 16;  // of a fragment
constexpr int TILE_BYTES = 1024 + 32 * WORDS;

// Then come the channel scales of each unit, its sums for each of `warps_k`, and each warp's stages.
struct alignas(128) Shared {
  int experts[32];
  float factors[32];  // the token's scale, or each choice's weight
  u32 largest[32];
  char inputs[CHOICES * 128 * STEPS];
};
extern __shared__ Shared shared[];

// This thread block's fragments, and this warp's place among them.
struct Partition {
  const Params& p;
  u32 out_row, first, frags;  // the block computes fragments `first` to `first + frags - 1` of that row
  u32 choice, warp_n, warp_k;
  u32 thread;  // this thread's number among the block's threads that have the same choice

  INLINE Partition(const Params& p) : p(p), out_row(blockIdx.x % p.m) {
    const u32 index = blockIdx.x / p.m, count = (gridDim.x - out_row + p.m - 1) / p.m;
    first = index * FRAGS_N / count, frags = (index + 1) * FRAGS_N / count - first;
    const u32 warp = warp_number();
    choice = warp % CHOICES, warp_n = warp / CHOICES % p.warps_n, warp_k = warp / CHOICES / p.warps_n;
    thread = warp / CHOICES * 32 + threadIdx.x % 32;
  }

  INLINE char* inputs() const { return shared->inputs; }
  INLINE float* channel_scales() const { return reinterpret_cast<float*>(shared + 1); }
  INLINE Acc* sums(u32 unit) const {
    return reinterpret_cast<Acc*>(channel_scales() + 16 * CHOICES * p.max_frags) + 16 * p.warps_k * unit;
  }
  INLINE u32 stages() const { return address(sums(CHOICES * p.max_frags)) + threadIdx.x / 32 * STAGES * TILE_BYTES; }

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
    Acc sum = 0;
#pragma unroll 2
    for (int i = 0; i < p.warps_k; ++i) sum += sums(unit)[16 * i + row];
    return fmaf(float(sum) * channel_scales()[16 * unit + row], scale, BIASED ? widen<BF16>(*bias) : 0.0f);
  }
};

// One warp's tiles. All eight columns of its MMAs hold the same token.
struct Gemv {
  const Params& p;
  const Partition& part;
  const char *values, *scales;
  u32 lane = in_register(threadIdx.x % 32), stages, to_word, steps;  // for each fragment
  u32 first_block, end, next_frag, steps_left = 0;

  INLINE Gemv(const Params& p, const Partition& part)
      : p(p), part(part), stages(in_register(part.stages() + 16 * lane)),
        to_word(in_register(1024 + lane / 4 * 4 - 16 * lane)),
        steps(in_register((STEPS - part.warp_k + p.warps_k - 1) / p.warps_k)), next_frag(part.first + part.warp_n) {}

  INLINE void start(int expert) {
    first_block = (expert * STEPS + part.warp_k) * BLOCKS_N, end = expert < 0 ? 0 : part.first + part.frags;
    seek();
#pragma unroll 1
    for (int i = 0; i < STAGES; ++i) fetch(stages + i * TILE_BYTES);
    part.prefetch_biases(expert);
    const float* const from = p.channel_scales + i64(expert) * BLOCKS_N * 64 + 16 * part.first;
#pragma unroll 1
    for (u32 i = part.thread; part.first + i / 4 < end; i += blockDim.x / CHOICES)
      cp_async_16_once(address(part.channel_scales() + 16 * (i / 4 * CHOICES + part.choice) + i % 4 * 4), from + 4 * i);
  }

  // The down kernel starts as the last fragments are fetched. Sooner, its fetches would hold these up; later, two of
  // its blocks could land on a multiprocessor that has fallen idle.
  INLINE void seek() {
    if (next_frag < end) {
      const u64 block = first_block + next_frag / 4;
      values = p.values + block * 4096 + (next_frag % 4 * 256 + lane / 16 * 1024 + lane % 16 * 16);
      scales = p.group_scales + block * WORDS * 128 + (next_frag % 4 * 32 + lane / 2 * 128 + lane % 2 * 16);
      steps_left = steps, next_frag += p.warps_n;
      if (ACTIVATES && next_frag >= end) pdl_launch_dependents();
    }
  }

  INLINE void fetch(u32 tile) {
    if (steps_left) {
      cp_async_16_once(tile, values), cp_async_16_once(tile + 512, values + 2048);
      if (lane < 2 * WORDS) cp_async_16_once(tile + 1024, scales);
      values += u64(p.warps_k) * (BLOCKS_N * 4096), scales += u64(p.warps_k) * (BLOCKS_N * WORDS * 128);
      if (--steps_left == 0) seek();
    }
    cp_async_commit();
  }

  INLINE void multiply() {
    const u32 first_input =
        in_register(address(part.inputs()) + (part.choice * STEPS + part.warp_k) * 128 + lane / 8 * 16);
    u32 tile = stages;
    u32 to = in_register(address(part.sums(part.warp_n * CHOICES + part.choice) + 16 * part.warp_k + lane / 4));
#pragma unroll 1
    for (u32 frag = part.first + part.warp_n; frag < end;
         frag += p.warps_n, to += 64 * CHOICES * p.warps_k * p.warps_n) {
      Acc sums[4] = {};
#pragma unroll 1
      for (u32 step = steps, input = first_input; step; --step, input += 128 * p.warps_k) {
        cp_async_wait<STAGES - 1>();
        __syncwarp();
        u32 codes[2][4], x[2][4];
        Dequantizer dequantizers[WORDS][2];
#pragma unroll
        for (int g = 0; g < WORDS; ++g) {
          const int words = load_word(tile + to_word + g * 32);
          dequantizers[g][0] = Dequantizer(words, false), dequantizers[g][1] = Dequantizer(words, true);
        }
#pragma unroll
        for (int i = 0; i < 2; ++i) ldmatrix(codes[i], tile + i * 512), ldmatrix(x[i], input + i * 64);
#pragma unroll
        for (int h = 0; h < 2; ++h) {
          u32 low[4], high[4];
#pragma unroll
          for (int i = 0; i < 4; ++i) {
            const int column = 32 * h + i / 2 * 16;
            low[i] = dequantizers[word_of(column)][i % 2].half<0>(codes[h][i]);
            high[i] = dequantizers[word_of(64 + column)][i % 2].half<1>(codes[h][i]);
          }
          mma(sums, low, x[0] + 2 * h), mma(sums, high, x[1] + 2 * h);
        }
        __syncwarp();
        fetch(tile);
        tile = tile == stages + (STAGES - 1) * TILE_BYTES ? stages : tile + TILE_BYTES;
      }
      if (lane % 4 == 0) store_word(to, bits(sums[0])), store_word(to + 32, bits(sums[2]));
    }
    cp_async_wait_all();
  }
};
