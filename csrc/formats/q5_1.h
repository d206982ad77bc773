// 5-bit levels, an f16 scale and an f16 minimum: Q5_1.
#pragma once

namespace forerun {
namespace {

template <>
struct Format<Dtype::q5_1> : WithMinimum<5> {};

// Those two, and the five bits.
template <>
struct Source<Quant::q5_1> {
  static FORERUN_INLINE void repack(const StoredBlocks& from, Writing at) {
    U groups[kGroups];
    from.five_bits(4, groups);
    Levels<5>::write(at, groups);
    FORERUN_EACH(i, 2) write_16_bits(at.block + Format<Dtype::q5_1>::kScalesAt, i, at.column, from.word(0) >> 16 * i);
  }
};

}  // namespace
}  // namespace forerun
