// AVX2 alone, whose products of bytes are summed in 16 bits.
#define FORERUN_SHORT_SUMS
#define FORERUN_SPREAD_PREFETCH
#include "isa/avx2.h"

namespace forerun {
namespace {

constexpr int kIntRows = 4;

FORERUN_INLINE I widen(I pairs) {
  return (I)_mm256_madd_epi16((__m256i)pairs, _mm256_set1_epi16(1));
}

// Levels of 8 bits would overflow those sums. So they are widened to 16, the even ones and then the
// odd ones, once for all rows of a tile. Moving their signs to the activations costs more for each row.
FORERUN_INLINE U every_other_level(U levels, int first) {
  return first ? (U)_mm256_srli_epi16((__m256i)levels, 8) : levels & 0x00ff00ff;
}
FORERUN_INLINE I dot_q8(I sum, U weights, I x) { return sum + (I)_mm256_madd_epi16((__m256i)weights, (__m256i)x); }

// The sums stay in 16 bits until `widen`. `short_run` says for how long they can.
FORERUN_INLINE I dot_narrow(I pairs, U weights, I x) {
  return (I)_mm256_add_epi16((__m256i)pairs, _mm256_maddubs_epi16((__m256i)weights, (__m256i)x));
}

}  // namespace
}  // namespace forerun

#include "ops/table.h"
constinit const forerun::Kernels forerun::kAvx2 = forerun::table("avx2");
