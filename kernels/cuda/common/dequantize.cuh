// Four-bit codes to 8-bit tensor-core operands, with the group's scale folded in. weights/pack.py has the layout.
//
// A `Dequantizer` is made from a scale word of two rows, and serves one of them. From a word of eight codes,
// `half<0>` gives four weights of the block's first 64 columns, and `half<1>` four of its last.

#if FP4
#include "common/dequantize_fp4.cuh"
#else
#include "common/dequantize_int4.cuh"
#endif

constexpr int WORDS = (FP4 ? 64 : 128) / GROUP;  // scale words for two rows of a block

// Which of them has this column's scale.
INLINE constexpr int word_of(int column) { return column / GROUP % WORDS; }
