// AVX2 alone, whose products of bytes are summed in 16 bits.
#define FORERUN_SHORT_SUMS
#define FORERUN_SPREAD_PREFETCH
#include "isa/avx2.h"

namespace forerun {
namespace {

FORERUN_INLINE I dot_shorts(I sum, I a, I b) { return (I)_mm256_add_epi32((__m256i)sum, _mm256_madd_epi16((__m256i)a, (__m256i)b)); }

// Staging keeps each pair of products within 16 bits.
FORERUN_INLINE I dot_q8(I sum, U weights, I x) {
  return dot_shorts(sum, (I)_mm256_maddubs_epi16((__m256i)weights, (__m256i)x), splat(0x10001));
}

// Each lane is two 16-bit sums. ops/dots.h says for how long they can stay so.
FORERUN_INLINE I dot_narrow(I pairs, U weights, I x) {
  return (I)_mm256_add_epi16((__m256i)pairs, _mm256_maddubs_epi16((__m256i)weights, (__m256i)x));
}

}  // namespace
}  // namespace forerun

#include "ops/table.h"
constinit const forerun::Kernels forerun::kAvx2 = forerun::table("avx2");
