// Nibbles that are 4-bit floats, and a power of two: MXFP4. The levels are those floats doubled.
// The scale is a bf16, since an f16 lacks its range.
#pragma once

namespace forerun {
namespace {

template <>
struct Format<Dtype::mxfp4> : Quantized<4, 12> {
  static constexpr int kBits = 5;

  static FORERUN_INLINE U levels(Reading at, int group) {
    constexpr Table values = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
    return look_up(values + kZero, Stored::read(at, group));
  }

  static FORERUN_INLINE F scale(Reading at, int) {
    return (F)(__builtin_convertvector(load<Halves>(at.block + kScalesAt + at.column * 2), U) << 16);
  }
};

// A byte e, for a scale of 2^(e - 128), and the nibbles.
template <>
struct Source<Quant::mxfp4> {
  static FORERUN_INLINE void repack(const StoredBlocks& from, Writing at) {
    U groups[kGroups];
    from.nibbles(1, groups);
    Levels<4>::write(at, groups);
    const U e = from.word(0) & 255, subnormal = (e + 1) << 5;
    write_16_bits(at.block + Format<Dtype::mxfp4>::kScalesAt, 0, at.column, e < 2 ? subnormal : (e - 1) << 7);
  }
};

}  // namespace
}  // namespace forerun
