// From a stage's blocks of codes in shared memory to the MMAs' weight operands, for FRAGS fragments of one warp.

// A stage is dequantized in units: columns 32 h to 32 h + 31 of one fragment, and the same 64 further on.
template <int FRAGS>
struct WeightFragments {
  static constexpr int UNITS = 2 * FRAGS;
  u32 code_place, word_place;
  u32 codes[UNITS][4];
  int words[FRAGS][WORDS];
  Dequantizer dequantizers[WORDS][2];
  u32 operands[2][8];  // one is filled while the tensor core reads the other

  WeightFragments() = default;
  INLINE WeightFragments(int index, int lane) {  // of these fragments, among the tile's
    const int block = index * FRAGS / 4, frag = index * FRAGS % 4;
    code_place = block * 4096 + lane / 16 * 1024 + (frag * 16 + lane % 16) * 16;
    word_place = (block * WORDS * 32 + frag * 8 + lane / 4) * 4;
  }

  // The `h` of the first unit that needs this scale word.
  static INLINE constexpr int first_use(int word) { return word * GROUP % 64 / 32; }

  template <class Stage>
  INLINE void load(const Stage& stage, int unit) {
    const int s = unit / 2, h = unit % 2;
#pragma unroll
    for (int g = 0; g < WORDS; ++g)
      if (h == first_use(g)) words[s][g] = load_word(stage.scales_address() + word_place + g * 128 + s * 32);
    ldmatrix(codes[unit], stage.codes_address() + code_place + s * 256 + h * 2048);
  }

  INLINE void dequantize(int unit) {
    const int s = unit / 2, h = unit % 2;
#pragma unroll
    for (int i = 0; i < 2 * WORDS; ++i)
      if (h == first_use(i / 2)) dequantizers[i / 2][i % 2] = Dequantizer(words[s][i / 2], i % 2);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int column = 32 * h + i / 2 * 16;
      operands[h][i] = dequantizers[word_of(column)][i % 2].half<0>(codes[unit][i]);
      operands[h][4 + i] = dequantizers[word_of(64 + column)][i % 2].half<1>(codes[unit][i]);
    }
  }
};
