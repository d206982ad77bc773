// AVX2 with the dot product of bytes: Intel from the 12th generation, without AVX-512.
#include "isa/avx2.h"

namespace forerun {
namespace {

// AVX-512 has the same instruction in another encoding, with which its processors can test this file.
#ifdef FORERUN_EVEX_VNNI
#define FORERUN_ENCODING ""
#else
#define FORERUN_ENCODING "%{vex%} "
#endif

FORERUN_INLINE I dot_narrow(I sum, U weights, I x) {
  asm(FORERUN_ENCODING "vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(weights), "x"(x));
  return sum;
}
FORERUN_INLINE I dot_q8(I sum, U weights, I x) { return dot_narrow(sum, weights, x); }
FORERUN_INLINE I dot_shorts(I sum, I a, I b) {
  asm(FORERUN_ENCODING "vpdpwssd %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
  return sum;
}

}  // namespace
}  // namespace forerun

#include "ops/table.h"
constinit const forerun::Kernels forerun::kAvxVnni = forerun::table("avxvnni");
