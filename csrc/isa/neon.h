// What the instruction sets with 32 registers of 4 lanes share.
#pragma once

#include <arm_neon.h>

#define FORERUN_LANES 4
#include "isa/vectors.h"

namespace forerun {
namespace {

constexpr int kFloatRows = 5;  // 5 x 4 sums, four weights and the broadcasts
constexpr int kAccumulators = 20;

FORERUN_INLINE F fma(F a, F b, F c) {
  return (F)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b);
}
FORERUN_INLINE F from_f16(Halves halves) { return (F)vcvt_f32_f16((float16x4_t)halves); }
FORERUN_INLINE Halves to_f16(F x) { return (Halves)vcvt_f16_f32((float32x4_t)x); }

FORERUN_INLINE I load_bytes(const uint8_t* from) {
  return (I)vmovl_s16(vget_low_s16(vmovl_s8((int8x8_t)vdup_n_u32(load<uint32_t>(from)))));
}
FORERUN_INLINE Halves to_shorts(I x) { return __builtin_convertvector(x, Halves); }
FORERUN_INLINE Bytes to_bytes(I x) { return __builtin_convertvector(x, Bytes); }
FORERUN_INLINE U look_up(Table table, U nibbles) { return (U)vqtbl1q_s8((int8x16_t)table, (uint8x16_t)nibbles); }

// A long sum of 16-bit products takes two registers, whose neighbouring lanes are added at the end.
#define FORERUN_SHORT_SUM
struct ShortSum {
  int32x4_t low = {}, high = {};

  FORERUN_INLINE void add(I a, I b) {
    low = vmlal_s16(low, vget_low_s16((int16x8_t)a), vget_low_s16((int16x8_t)b));
    high = vmlal_high_s16(high, (int16x8_t)a, (int16x8_t)b);
  }
  FORERUN_INLINE I total() const { return (I)vpaddq_s32(low, high); }
};
FORERUN_INLINE I dot_shorts(I sum, I a, I b) {
  ShortSum products;
  products.add(a, b);
  return (I)((U)sum + (U)products.total());
}

}  // namespace
}  // namespace forerun
