// Vector types of FORERUN_LANES 32-bit lanes. An instruction set's file includes this, defines
// the few operations that C++ operators cannot express, and then includes ops/table.h.
//
// All of it is in an unnamed namespace and uses no library templates, so that the linker cannot
// hand code built for one instruction set to another.
#pragma once

#include <cstring>
#include <utility>

#include "kernels.h"

#define FORERUN_INLINE inline __attribute__((always_inline))
#define FORERUN_UNROLL _Pragma("GCC unroll 32")
#define FORERUN_EACH(index, count) FORERUN_UNROLL for (int index = 0; index < count; index++)

namespace forerun {
namespace {

constexpr int kLanes = FORERUN_LANES;
typedef float F __attribute__((vector_size(4 * kLanes)));
typedef int32_t I __attribute__((vector_size(4 * kLanes)));
typedef uint32_t U __attribute__((vector_size(4 * kLanes)));
typedef uint16_t Halves __attribute__((vector_size(2 * kLanes)));
typedef int8_t Bytes __attribute__((vector_size(kLanes)));
typedef int8_t Table __attribute__((vector_size(16)));  // a byte for each value of a nibble

template <class T>
FORERUN_INLINE T load(const void* from) {
  T value;
  memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
FORERUN_INLINE void store(void* to, T value) {
  memcpy(to, &value, sizeof value);
}

FORERUN_INLINE F splat(float x) { return x - F{}; }  // not +, which would lose the sign of -0
FORERUN_INLINE I splat(int32_t x) { return x + I{}; }
FORERUN_INLINE F to_floats(I x) { return __builtin_convertvector(x, F); }

}  // namespace
}  // namespace forerun
