// bf16 weights. A block is [input / 2][output][2], the pairs that the bf16 dot product takes.
#pragma once

namespace forerun {
namespace {

template <>
struct Format<Dtype::bf16> {
  static FORERUN_INLINE void write(const F* w, uint8_t* block, int column) {
    for (int k = 0; k < kBlock; k += 2)
      store(block + k / 2 * kLine + column * 4, round_bf16(w[k]) >> 16 | round_bf16(w[k + 1]));
  }

  static FORERUN_INLINE float read(const uint8_t* block, int column, int k) {
    const uint32_t bits = load<uint32_t>(block + k / 2 * kLine + column * 4) >> k % 2 * 16 << 16;
    return load<float>(&bits);
  }
};

}  // namespace
}  // namespace forerun
