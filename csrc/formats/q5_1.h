// 5-bit levels, an f16 scale and an f16 minimum: Q5_1 and Q5_0.
#pragma once

namespace forerun {
namespace {

template <>
struct Format<Dtype::q5_1> : WithMinimum<5> {};

// Both end with a word that has each input's fifth bit, and the nibbles.
FORERUN_INLINE void repack_five_bits(const StoredBlocks& from, int offset, U scale, U minimum, Writing at) {
  U groups[kGroups];
  from.nibbles(offset + 4, groups);
  const U fifth = from.word(offset);
  // The product has a copy of the four bits every seven places, so that bit i lands in byte i.
  FORERUN_EACH(g, kGroups) groups[g] |= ((fifth >> 4 * g & 15) * 0x204081 & in_each_byte(1)) << 4;
  Levels<5>::write(at, groups);
  write_16_bits(at.block + Format<Dtype::q5_1>::kScalesAt, 0, at.column, scale);
  write_16_bits(at.block + Format<Dtype::q5_1>::kScalesAt, 1, at.column, minimum);
}

template <>
struct Source<Quant::q5_1> {
  static FORERUN_INLINE void repack(const StoredBlocks& from, Writing at) {
    const U halves = from.word(0);
    repack_five_bits(from, 4, halves, halves >> 16, at);
  }
};

// Level 16 is zero, so the minimum is -16 scales. That is an f16 too, unless a weight is beyond
// 65,504. Then it is NaN, which reaches the logits and is reported.
template <>
struct Source<Quant::q5_0> {
  static FORERUN_INLINE void repack(const StoredBlocks& from, Writing at) {
    const U scale = from.word(0);
    const F minimum = from_f16(__builtin_convertvector(scale, Halves)) * -16.f;
    const U rounded = __builtin_convertvector(saturate_f16(minimum), U);
    repack_five_bits(from, 2, scale, magnitude(minimum) <= 65504.f ? rounded : U{} + 0x7e00, at);
  }
};

}  // namespace
}  // namespace forerun
