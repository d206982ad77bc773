// 4-bit weights. A block is f16 scales[output], then bytes [4][output][4], offset by 8. The low
// nibbles are inputs 0 to 15, and the high ones inputs 16 to 31.
#pragma once

namespace forerun {
namespace {

template <>
struct Format<Dtype::q4> {
  static FORERUN_INLINE void write(const F* w, uint8_t* block, int column) {
    // Searching for the scale of least squared error made SmolLM2-1.7B's output worse, not better.
    const Scale scale(extreme(w) / -8.f);
    store(block + column * 2, to_f16(scale.value));
    for (int g = 0; g < 4; g++)
      store(block + kScaleBytes + g * kLine + column * 4,
            four_bytes(w + 4 * g, scale.inverse, 8) | four_bytes(w + 16 + 4 * g, scale.inverse, 8) << 4);
  }

  static FORERUN_INLINE float read(const uint8_t* block, int column, int k) {
    return read_f16(block, column) * float((read_quant(block, column, k % 16) >> k / 16 * 4 & 15) - 8);
  }
};

}  // namespace
}  // namespace forerun
