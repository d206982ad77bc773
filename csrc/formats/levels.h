// How the small whole numbers of a quantised block, its levels, lie in memory.
//
// A group is four inputs in a row, whose levels are read as the four bytes of a word for each output.
// A block starts with `bits` lines of such words, which hold its eight groups.
#pragma once

namespace forerun {
namespace {

constexpr int kGroups = kBlock / 4;

constexpr uint32_t in_each_byte(uint32_t byte) { return byte * 0x01010101; }

FORERUN_INLINE U read_line(Reading at, int line) { return load<U>(at.block + line * kLine + at.column * 4); }
FORERUN_INLINE void write_line(Writing at, int line, U words) { store(at.block + line * kLine + at.column * 4, words); }

template <int bits>
struct Levels;

template <>
struct Levels<8> {
  static FORERUN_INLINE U read(Reading at, int group) { return read_line(at, group); }

  static FORERUN_INLINE void write(Writing at, const U* groups) {
    FORERUN_EACH(g, kGroups) write_line(at, g, groups[g]);
  }
};

// A line has one group in its low nibbles, and the next in its high ones.
template <>
struct Levels<4> {
  static FORERUN_INLINE U read(Reading at, int group) {
    return read_line(at, group / 2) >> group % 2 * 4 & in_each_byte(15);
  }

  static FORERUN_INLINE void write(Writing at, const U* groups) {
    FORERUN_EACH(line, 4)
      write_line(at, line, (groups[2 * line] & in_each_byte(15)) | (groups[2 * line + 1] & in_each_byte(15)) << 4);
  }
};

// Four lines as above, and one in which bit g of each byte is the fifth bit of group g.
template <>
struct Levels<5> {
  static FORERUN_INLINE U read(Reading at, int group) {
    const U fifth = group < 4 ? read_line(at, 4) << (4 - group) : read_line(at, 4) >> (group - 4);
    return Levels<4>::read(at, group) | (fifth & in_each_byte(16));
  }

  static FORERUN_INLINE void write(Writing at, const U* groups) {
    Levels<4>::write(at, groups);
    U fifth = {};
    FORERUN_EACH(g, kGroups) fifth |= (groups[g] >> 4 & in_each_byte(1)) << g;
    write_line(at, 4, fifth);
  }
};

// Three lines hold three groups, which one mask reads, and a fourth in their top two bits.
template <>
struct Levels<6> {
  static FORERUN_INLINE U read(Reading at, int group) {
    const int first = group / 4 * 3;
    if (group % 4 < 3) return read_line(at, first + group % 4) & in_each_byte(63);
    U levels = {};
    FORERUN_EACH(i, 3) levels |= read_line(at, first + i) >> (6 - 2 * i) & in_each_byte(3 << 2 * i);
    return levels;
  }

  static FORERUN_INLINE void write(Writing at, const U* groups) {
    FORERUN_EACH(half, 2) FORERUN_EACH(i, 3)
      write_line(at, 3 * half + i, groups[4 * half + i] | (groups[4 * half + 3] << (6 - 2 * i) & in_each_byte(0xc0)));
  }
};

}  // namespace
}  // namespace forerun
