// AVX2 with FMA and F16C: 16 registers of 8 lanes.
#include <immintrin.h>

#define FORERUN_LANES 8
#define FORERUN_SHORT_SUMS
#define FORERUN_SPREAD_PREFETCH
#include "isa/vectors.h"

namespace forerun {
namespace {

// 6 x 2 sums, two weights and a broadcast. The integer tiles also hold magnitudes and constants.
constexpr int kFloatRows = 6, kIntRows = 4;
constexpr int kAccumulators = 8;
constexpr int kQ8Offset = 0;

FORERUN_INLINE F fma(F a, F b, F c) { return _mm256_fmadd_ps(a, b, c); }
FORERUN_INLINE F from_f16(Halves halves) { return _mm256_cvtph_ps((__m128i)halves); }
FORERUN_INLINE Halves to_f16(F x) { return (Halves)_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }

FORERUN_INLINE I load_bytes(const uint8_t* from) { return (I)_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i*)from)); }
FORERUN_INLINE U look_up(Table table, U nibbles) {
  return (U)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256((__m128i)table), (__m256i)nibbles);
}

FORERUN_INLINE I widen(I pairs) {
  return (I)_mm256_madd_epi16((__m256i)pairs, _mm256_set1_epi16(1));
}

// Offset weights would saturate the 16-bit products, so their signs move to the activations.
FORERUN_INLINE I dot_q8(I sum, U weights, I x) {
  __m256i w = (__m256i)(weights ^ 0x80808080);
  return sum + widen((I)_mm256_maddubs_epi16(_mm256_abs_epi8(w), _mm256_sign_epi8((__m256i)x, w)));
}

// The sums stay in 16 bits until `widen`. `short_run` says for how long they can.
FORERUN_INLINE I dot_narrow(I pairs, U weights, I x) {
  return (I)_mm256_add_epi16((__m256i)pairs, _mm256_maddubs_epi16((__m256i)weights, (__m256i)x));
}

}  // namespace
}  // namespace forerun

#include "ops/table.h"
constinit const forerun::Kernels forerun::kAvx2 = forerun::table("avx2");
