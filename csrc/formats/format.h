// What a weight format provides.
#pragma once

namespace forerun {
namespace {

constexpr int kLine = kPanel * 4;  // the bytes of one 32-bit word for each output

// One block of a panel, and the header of its chunk, from output `column` on.
template <class Byte>
struct Cursor {
  Byte *header, *block;
  int column;
};
using Reading = Cursor<const uint8_t>;
using Writing = Cursor<uint8_t>;

// Each format's header specialises this. A float format has these, and a quantised one has what
// quantized.h describes:
//   write(w, at)  stores kLanes outputs; w[k] holds input k of each
//   read(at, k)   the weight of one output and input
template <Dtype dtype>
struct Format;

// The block that holds this output and input.
FORERUN_INLINE Writing locate(const Packed& matrix, int output, int input) {
  const Dtype dtype = matrix.dtype;
  uint8_t* header = matrix.data + output / kPanel * matrix.panel_bytes + input / kChunk * span_bytes(dtype, kChunk);
  return {header, header + header_bytes(dtype) + input % kChunk / kBlock * block_bytes(dtype), output % kPanel};
}

}  // namespace
}  // namespace forerun
