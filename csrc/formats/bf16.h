// bf16 weights. A block is [input / 2][output][2], the pairs that the bf16 dot product takes.
#pragma once

namespace forerun {
namespace {

template <>
struct Format<Dtype::bf16> {
  static FORERUN_INLINE void write(const F* w, Writing at) {
    for (int k = 0; k < kBlock; k += 2)
      store(at.block + k / 2 * kLine + at.column * 4, round_bf16(w[k]) >> 16 | round_bf16(w[k + 1]));
  }

  static FORERUN_INLINE float read(Reading at, int k) {
    const uint32_t bits = load<uint32_t>(at.block + k / 2 * kLine + at.column * 4) >> k % 2 * 16 << 16;
    return load<float>(&bits);
  }
};

}  // namespace
}  // namespace forerun
