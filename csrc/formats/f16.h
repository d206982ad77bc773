// f16 weights, saturated. A block is [input][output].
#pragma once

namespace forerun {
namespace {

template <>
struct Format<Dtype::f16> {
  static FORERUN_INLINE void write(const F* w, Writing at) {
    for (int k = 0; k < kBlock; k++) store(at.block + (k * kPanel + at.column) * 2, saturate_f16(w[k]));
  }

  static FORERUN_INLINE float read(Reading at, int k) {
    return from_f16(Halves{load<uint16_t>(at.block + (k * kPanel + at.column) * 2)})[0];
  }
};

}  // namespace
}  // namespace forerun
