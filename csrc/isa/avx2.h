// What the instruction sets with 16 registers of 8 lanes share: AVX2, FMA and F16C.
#pragma once

#include <immintrin.h>

#define FORERUN_LANES 8
#define FORERUN_FEW_REGISTERS
#include "isa/vectors.h"

namespace forerun {
namespace {

constexpr int kFloatRows = 6;  // 6 x 2 sums, two weights and a broadcast
constexpr int kAccumulators = 8;
constexpr int kQ8Offset = 128;

FORERUN_INLINE F fma(F a, F b, F c) { return _mm256_fmadd_ps(a, b, c); }
FORERUN_INLINE F from_f16(Halves halves) { return _mm256_cvtph_ps((__m128i)halves); }
FORERUN_INLINE Halves to_f16(F x) { return (Halves)_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }

FORERUN_INLINE I load_bytes(const uint8_t* from) { return (I)_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i*)from)); }
// GCC would convert the lanes one at a time.
FORERUN_INLINE Halves to_shorts(I x) {
  return (Halves)_mm_packs_epi32(_mm256_castsi256_si128((__m256i)x), _mm256_extracti128_si256((__m256i)x, 1));
}
FORERUN_INLINE Bytes to_bytes(I x) {
  const __m128i halves = (__m128i)to_shorts(x);
  const __m128i bytes = _mm_packs_epi16(halves, halves);
  return load<Bytes>(&bytes);
}
FORERUN_INLINE U look_up(Table table, U nibbles) {
  return (U)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256((__m128i)table), (__m256i)nibbles);
}

}  // namespace
}  // namespace forerun
