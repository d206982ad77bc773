// Nibbles that pick from 16 unevenly spaced levels: IQ4_NL and IQ4_XS. A block's f16 scale
// multiplies one in the chunk's header.
#pragma once

namespace forerun {
namespace {

template <>
struct Format<Dtype::iq4> : Quantized<4, 128> {
  static constexpr int kBits = 8;

  static FORERUN_INLINE U levels(Reading at, int group) {
    constexpr Table values = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};
    return look_up(values ^ -128, Stored::read(at, group));
  }

  static FORERUN_INLINE F scale(Reading at, int) {
    return read_f16(at.header, 0, at.column) * read_f16(at.block + kScalesAt, 0, at.column);
  }
};

// Laid out like Q4_0.
template <>
struct Source<Quant::iq4_nl> {
  static FORERUN_INLINE void repack(const StoredBlocks& from, Writing at) {
    Source<Quant::q4_0>::repack(from, at);
    store(at.header + at.column * 2, to_f16(splat(1.f)));
  }
};

// An f16, the upper two and then the lower four bits of eight scales, and each block's nibbles.
template <>
struct Source<Quant::iq4_xs> {
  static FORERUN_INLINE void repack(const StoredBlocks& from, Writing at) {
    const U first = from.word(0), lower = from.word(4);
    write_16_bits(at.header, 0, at.column, first);
    for (int b = 0; b < 8; b++) {
      const Writing block = blocks_later<Dtype::iq4>(at, b);
      const I scale = (I)((lower >> 4 * b & 15) | (first >> (16 + 2 * b) & 3) << 4) - 32;
      U groups[kGroups];
      from.nibbles(8 + 16 * b, groups);
      Levels<4>::write(block, groups);
      store(block.block + Format<Dtype::iq4>::kScalesAt + at.column * 2, to_f16(to_floats(scale)));
    }
  }
};

}  // namespace
}  // namespace forerun
