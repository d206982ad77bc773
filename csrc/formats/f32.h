// f32 weights. A block is [input][output].
#pragma once

namespace forerun {
namespace {

template <>
struct Format<Dtype::f32> {
  static FORERUN_INLINE void write(const F* w, uint8_t* block, int column) {
    for (int k = 0; k < kBlock; k++) store(block + k * kLine + column * 4, w[k]);
  }

  static FORERUN_INLINE float read(const uint8_t* block, int column, int k) {
    return load<float>(block + k * kLine + column * 4);
  }
};

}  // namespace
}  // namespace forerun
