// f16 weights, saturated. A block is [input][output].
#pragma once

namespace forerun {
namespace {

template <>
struct Format<Dtype::f16> {
  static FORERUN_INLINE void write(const F* w, uint8_t* block, int column) {
    for (int k = 0; k < kBlock; k++) store(block + (k * kPanel + column) * 2, saturate_f16(w[k]));
  }

  static FORERUN_INLINE float read(const uint8_t* block, int column, int k) {
    return read_f16(block, k * kPanel + column);
  }
};

}  // namespace
}  // namespace forerun
