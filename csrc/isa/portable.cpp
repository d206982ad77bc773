// The reference, in plain arithmetic. It defines the bits that every other path must give.
#define FORERUN_LANES 4
#include "isa/vectors.h"

namespace forerun {
namespace {

constexpr int kFloatRows = 4;  // the most rows in a tile of floats
constexpr int kAccumulators = 8;
constexpr int kQ8Offset = 128;  // what dot_q8 leaves in the weights, for the caller to correct

FORERUN_INLINE F fma(F a, F b, F c) {
  for (int i = 0; i < kLanes; i++) c[i] = __builtin_fmaf(a[i], b[i], c[i]);
  return c;
}

FORERUN_INLINE F from_f16(Halves halves) {
  U bits = __builtin_convertvector(halves, U), magnitude = bits & 0x7fff;
  U normal = (magnitude << 13) + (magnitude >= 0x7c00 ? U{} + (224u << 23) : U{} + (112u << 23));
  F subnormal = __builtin_convertvector((I)magnitude, F) * 0x1p-24f;
  return (F)((magnitude < 0x400 ? (U)subnormal : normal) | (bits & 0x8000) << 16);
}

// Rounds to nearest, ties to even. The caller has saturated x.
FORERUN_INLINE Halves to_f16(F x) {
  U magnitude = (U)x & 0x7fffffff;
  U normal = (magnitude - (112u << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  U subnormal = (U)((F)magnitude + 0.5f) & 0x7ff;  // the last bit of 0.5 is worth 2^-24
  U bits = magnitude < (113u << 23) ? subnormal : normal;
  bits = magnitude > 0x7f800000 ? U{} + 0x7e00 : bits;
  return __builtin_convertvector(bits | ((U)x >> 16 & 0x8000), Halves);
}

// A signed byte for each lane.
FORERUN_INLINE I load_bytes(const uint8_t* from) { return __builtin_convertvector(load<Bytes>(from), I); }
FORERUN_INLINE Halves to_shorts(I x) { return __builtin_convertvector(x, Halves); }
FORERUN_INLINE Bytes to_bytes(I x) { return __builtin_convertvector(x, Bytes); }

// Replaces each byte, which is below 16, with that entry of the table.
FORERUN_INLINE U look_up(Table table, U nibbles) {
  Table bytes = (Table)nibbles;
  for (int i = 0; i < 16; i++) bytes[i] = table[bytes[i]];
  return (U)bytes;
}

// Adds to each lane the four products of its unsigned weight bytes and signed activation bytes.
// Elsewhere, dot_narrow takes only weights below 64.
FORERUN_INLINE I dot_narrow(I sum, U weights, I x) {
  for (int i = 0; i < 4; i++) sum += (I)(weights >> 8 * i & 255) * ((I)((U)x << (24 - 8 * i)) >> 24);
  return sum;
}
FORERUN_INLINE I dot_q8(I sum, U weights, I x) { return dot_narrow(sum, weights, x); }

// Adds to each lane the two products of its signed 16-bit halves.
FORERUN_INLINE I dot_shorts(I sum, I a, I b) {
  return (I)((U)sum + (U)(((I)((U)a << 16) >> 16) * ((I)((U)b << 16) >> 16)) + (U)((a >> 16) * (b >> 16)));
}

}  // namespace
}  // namespace forerun

#include "ops/table.h"
constinit const forerun::Kernels forerun::kPortable = forerun::table("portable");
