// 8-bit weights. A block is f16 scales[output], then bytes [input / 4][output][4], offset by 128.
#pragma once

namespace forerun {
namespace {

template <>
struct Format<Dtype::q8> {
  static FORERUN_INLINE void write(const F* w, uint8_t* block, int column) {
    const Scale scale(extreme(w) / -128.f);
    store(block + column * 2, to_f16(scale.value));
    for (int g = 0; g < 8; g++)
      store(block + kScaleBytes + g * kLine + column * 4, four_bytes(w + 4 * g, scale.inverse, 128));
  }

  static FORERUN_INLINE float read(const uint8_t* block, int column, int k) {
    return read_f16(block, column) * float(read_quant(block, column, k) - 128);
  }
};

}  // namespace
}  // namespace forerun
