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
FORERUN_INLINE Bytes to_bytes(I x) { return __builtin_convertvector(x, Bytes); }
FORERUN_INLINE U look_up(Table table, U nibbles) { return (U)vqtbl1q_s8((int8x16_t)table, (uint8x16_t)nibbles); }

}  // namespace
}  // namespace forerun
