// AVX-512 with VNNI: 32 registers of 16 lanes.
#pragma once

#include <immintrin.h>

#define FORERUN_LANES 16
#include "isa/vectors.h"

namespace forerun {
namespace {

constexpr int kFloatRows = 12;  // 12 x 2 sums, two weights and a broadcast
constexpr int kAccumulators = 24;
constexpr int kQ8Offset = 128;

FORERUN_INLINE F fma(F a, F b, F c) { return _mm512_fmadd_ps(a, b, c); }
FORERUN_INLINE F from_f16(Halves halves) { return _mm512_maskz_cvtph_ps(0xffff, (__m256i)halves); }
FORERUN_INLINE Halves to_f16(F x) {
  return (Halves)_mm512_maskz_cvtps_ph(0xffff, x, _MM_FROUND_TO_NEAREST_INT);
}

FORERUN_INLINE I load_bytes(const uint8_t* from) { return (I)_mm512_maskz_cvtepi8_epi32(0xffff, load<__m128i>(from)); }
FORERUN_INLINE Halves to_shorts(I x) { return __builtin_convertvector(x, Halves); }
FORERUN_INLINE Bytes to_bytes(I x) { return __builtin_convertvector(x, Bytes); }
FORERUN_INLINE U look_up(Table table, U nibbles) {
  return (U)_mm512_shuffle_epi8(_mm512_maskz_broadcast_i32x4(0xffff, (__m128i)table), (__m512i)nibbles);
}

// In assembly because GCC copies the intrinsic's accumulator to another register at each use.
FORERUN_INLINE I dot_narrow(I sum, U weights, I x) {
  asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(x));
  return sum;
}
FORERUN_INLINE I dot_q8(I sum, U weights, I x) { return dot_narrow(sum, weights, x); }
FORERUN_INLINE I dot_shorts(I sum, I a, I b) {
  asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}

}  // namespace
}  // namespace forerun
