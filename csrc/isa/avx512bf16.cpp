// AVX-512 with the bf16 dot product, which does two of the reference's multiply-adds at once.
#define FORERUN_BF16_DOT
#define FORERUN_WINOGRAD
#include "isa/avx512.h"

namespace forerun {
namespace {

FORERUN_INLINE F dot_bf16(F sum, U weights, I x) {
  return _mm512_dpbf16_ps(sum, (__m512bh)weights, (__m512bh)x);
}

}  // namespace
}  // namespace forerun

#include "ops/table.h"
constinit const forerun::Kernels forerun::kAvx512Bf16 = forerun::table("avx512bf16");
