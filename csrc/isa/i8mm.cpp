// NEON with the matrix product of bytes, which does the work of two dot products.
#define FORERUN_ROW_PAIRS
#include "isa/neon.h"

namespace forerun {
namespace {

constexpr int kQ8Offset = 128;

FORERUN_INLINE I dot_narrow(I sum, U weights, I x) {
  return (I)vusdotq_s32((int32x4_t)sum, (uint8x16_t)weights, (int8x16_t)x);
}
FORERUN_INLINE I dot_q8(I sum, U weights, I x) { return dot_narrow(sum, weights, x); }

// The sums of two rows and four outputs. Each half has two outputs, and for each of those both rows.
struct RowPair {
  int32x4_t low, high;

  static FORERUN_INLINE RowPair of(I first, I second) {
    return {vzip1q_s32((int32x4_t)first, (int32x4_t)second), vzip2q_s32((int32x4_t)first, (int32x4_t)second)};
  }
  FORERUN_INLINE I first() const { return (I)vuzp1q_s32(low, high); }
  FORERUN_INLINE I second() const { return (I)vuzp2q_s32(low, high); }

  // Two groups of levels, times eight activations of each row.
  FORERUN_INLINE void add(U group, U next_group, const int8_t* first_row, const int8_t* second_row) {
    const int8x16_t x = vcombine_s8(vld1_s8(first_row), vld1_s8(second_row));
    low = vusmmlaq_s32(low, (uint8x16_t)vzip1q_u32((uint32x4_t)group, (uint32x4_t)next_group), x);
    high = vusmmlaq_s32(high, (uint8x16_t)vzip2q_u32((uint32x4_t)group, (uint32x4_t)next_group), x);
  }
};

}  // namespace
}  // namespace forerun

#include "ops/table.h"
constinit const forerun::Kernels forerun::kI8mm = forerun::table("i8mm");
