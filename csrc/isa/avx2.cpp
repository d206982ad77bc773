// AVX2 alone, whose products of bytes are summed in 16 bits.
#define FORERUN_SHORT_SUMS
#define FORERUN_SPREAD_PREFETCH
#define FORERUN_UNPACKED_CHUNKS
#include "isa/avx2.h"

namespace forerun {
namespace {

constexpr int kIntRows = 4;

FORERUN_INLINE I widen(I pairs) {
  return (I)_mm256_madd_epi16((__m256i)pairs, _mm256_set1_epi16(1));
}

// Staging keeps each pair of products within 16 bits.
FORERUN_INLINE I dot_q8(I sum, U weights, I x) { return sum + widen((I)_mm256_maddubs_epi16((__m256i)weights, (__m256i)x)); }

// The sums stay in 16 bits until `widen`. `dot_groups` says for how long they can.
FORERUN_INLINE I dot_narrow(I pairs, U weights, I x) {
  return (I)_mm256_add_epi16((__m256i)pairs, _mm256_maddubs_epi16((__m256i)weights, (__m256i)x));
}

}  // namespace
}  // namespace forerun

#include "ops/table.h"
constinit const forerun::Kernels forerun::kAvx2 = forerun::table("avx2");
