// What a weight format provides, and the rounding that the block formats share.
#pragma once

namespace forerun {
namespace {

// Each format's header specialises this with two functions over one block of a panel:
//   write(w, block, column)  stores kLanes outputs from `column` on; w[k] holds input k of each
//   read(block, column, k)   the weight of one output and input
template <Dtype dtype>
struct Format;

constexpr int kLine = kPanel * 4;        // the bytes of one 32-bit word for each output
constexpr int kScaleBytes = kPanel * 2;  // a quantised block starts with an f16 scale for each

FORERUN_INLINE float read_f16(const uint8_t* halves, int index) {
  return from_f16(Halves{load<uint16_t>(halves + index * 2)})[0];
}

// Byte i of one output, in a quantised block whose bytes lie as [i / 4][output][4].
FORERUN_INLINE uint8_t read_quant(const uint8_t* block, int column, int i) {
  return block[kScaleBytes + i / 4 * kLine + column * 4 + i % 4];
}

// A scale as it will be stored, and its reciprocal, which is 0 for a block of zeros.
struct Scale {
  F value, inverse;
  FORERUN_INLINE explicit Scale(F exact) : value(from_f16(saturate_f16(exact))) {
    inverse = value == 0.f ? F{} : 1.f / value;
  }
};

// The weight of greatest magnitude in each lane, or NaN if a weight is not finite.
FORERUN_INLINE F extreme(const F* w) {
  F low = {}, high = {}, poison = {};
  FORERUN_UNROLL for (int k = 0; k < kBlock; k++) {
    low = lesser(low, w[k]);
    high = greater(high, w[k]);
    poison += w[k];
  }
  return (high < -low ? low : high) + poison * 0.f;
}

FORERUN_INLINE U four_bytes(const F* w, F inverse, int offset) {
  U bytes = {};
  FORERUN_UNROLL for (int i = 0; i < 4; i++) {
    I level = nearest_int(clamp(w[i] * inverse, float(-offset), float(offset - 1)));
    bytes |= ((U)(level + offset) & (2 * offset - 1)) << 8 * i;
  }
  return bytes;
}

}  // namespace
}  // namespace forerun
