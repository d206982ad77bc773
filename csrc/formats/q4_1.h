// 4-bit levels, an f16 scale and an f16 minimum: Q4_1.
#pragma once

namespace forerun {
namespace {

template <>
struct Format<Dtype::q4_1> : WithMinimum<4> {};

// An f16 scale, an f16 minimum and the nibbles.
template <>
struct Source<Quant::q4_1> {
  static FORERUN_INLINE void repack(const StoredBlocks& from, Writing at) {
    U groups[kGroups];
    from.nibbles(4, groups);
    Levels<4>::write(at, groups);
    const U halves = from.word(0);
    FORERUN_EACH(i, 2) write_16_bits(at.block + Format<Dtype::q4_1>::kScalesAt, i, at.column, halves >> 16 * i);
  }
};

}  // namespace
}  // namespace forerun
