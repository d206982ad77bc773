// NEON with the dot product.
#include "isa/neon.h"

namespace forerun {
namespace {

constexpr int kQ8Offset = 0;

FORERUN_INLINE I dot_narrow(I sum, U weights, I x) {
  return (I)vdotq_s32((int32x4_t)sum, (int8x16_t)weights, (int8x16_t)x);
}
FORERUN_INLINE I dot_q8(I sum, U weights, I x) { return dot_narrow(sum, weights ^ 0x80808080, x); }

}  // namespace
}  // namespace forerun

#include "ops/table.h"
constinit const forerun::Kernels forerun::kNeon = forerun::table("neon");
