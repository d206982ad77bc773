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

// The next two widen bytes by shuffles, which take a quarter of the instructions that shifts do.
constexpr I kEachTwice = I{0, 1, 2, 3, 4, 5, 6, 7} * 0x10001;
FORERUN_INLINE __m256i load_everywhere(const uint8_t* from) { return _mm256_set1_epi64x(load<int64_t>(from)); }

// For each lane, one byte in both 16-bit halves.
template <bool is_signed>
FORERUN_INLINE I load_pairs(const uint8_t* both) {
  if (is_signed) return (I)_mm256_srai_epi16(_mm256_shuffle_epi8(load_everywhere(both), (__m256i)(kEachTwice << 8)), 8);
  return (I)_mm256_shuffle_epi8(load_everywhere(both), (__m256i)((U)kEachTwice | 0x80008000));
}
FORERUN_INLINE I load_pairs(const uint8_t* low, const uint8_t* high) {
  const __m256i bytes = _mm256_blend_epi32(load_everywhere(low), load_everywhere(high), 0xcc);
  return (I)_mm256_shuffle_epi8(bytes, (__m256i)((U)kEachTwice | 0x80088000));
}

}  // namespace
}  // namespace forerun

#include "ops/table.h"
constinit const forerun::Kernels forerun::kAvx2 = forerun::table("avx2");
