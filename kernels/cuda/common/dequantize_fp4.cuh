// FP4's `Dequantizer`; see weights/fold_fp4.py. A row has two bytes of a scale word, one for each half of the block.
// Three bits of a code pick a byte from a table of its group's eight magnitudes: 0, 1, 2, 3, 4, 6, 8 and 12 units.

struct Magnitudes {
  u32 low, high;

  Magnitudes() = default;
  INLINE Magnitudes(u32 scale) {
    if constexpr (FP8) {
      // In E4M3's bits, doubling adds 8. Times 1.5 adds 4, or 5 if the mantissa is 1 to 5.
      const u32 more = GROUP == 32 ? 0 : 0x3e3e3e3e >> (scale & 31) & 1;
      low = scale * 0x01010100 + more * 0x01000000 + 0x0c080000;
      high = scale * 0x01010101 + more * 0x01000100 + 0x1c181410;
    } else if constexpr (GROUP == 32) {
      low = scale * 0x03020100, high = scale * 0x0c080604;
    } else {  // two at a time, in 16-bit lanes: the top byte of 16 * (step * scale + 8)
      low = prmt(scale * 0x00200000 + 0x00800080, scale * 0x00300010 + 0x00800080, 0x7351);
      high = prmt(scale * 0x00800040 + 0x00800080, scale * 0x00c00060 + 0x00800080, 0x7351);
    }
  }
};

struct Dequantizer {
  Magnitudes tables[2];

  Dequantizer() = default;
  INLINE Dequantizer(int words, bool second)
      : tables{prmt(words, 0, second ? 0x4442 : 0x4440), prmt(words, 0, second ? 0x4443 : 0x4441)} {}

  template <int HIGH>
  INLINE u32 half(u32 codes) const {
    const u32 choices = codes & 0x77777777, signs = HIGH ? codes : codes * 16;  // each in its byte's top bit
    const u32 sizes = prmt(tables[HIGH].low, tables[HIGH].high, HIGH ? high_half(choices) : choices);
    if constexpr (FP8) return signs & 0x80808080 | sizes;
    // -x is ~x + 1. The factor is 1 / 255, so it turns each 0xff into 1. No zero is negative, so nothing carries.
    const u32 negative = prmt(signs, 0, 0xba98);
    return negative * 0xfefefeff + (sizes ^ negative);
  }
};
