// f32 weights. A block is [input][output].
#pragma once

namespace forerun {
namespace {

template <>
struct Format<Dtype::f32> {
  static FORERUN_INLINE void write(const F* w, Writing at) {
    for (int k = 0; k < kBlock; k++) store(at.block + k * kLine + at.column * 4, w[k]);
  }

  static FORERUN_INLINE float read(Reading at, int k) {
    return load<float>(at.block + k * kLine + at.column * 4);
  }
};

}  // namespace
}  // namespace forerun
