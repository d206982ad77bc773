// Activations in the form that the tiles broadcast them from.
#pragma once

namespace forerun {
namespace {

// One chunk of one row, as int8 blocks. `offset` cancels the offset of the stored weights.
struct QuantizedChunk {
  int8_t quants[kChunk];
  struct {
    float scale;
    int32_t offset;
  } blocks[kChunk / kBlock];
};

#ifdef FORERUN_BF16_DOT
constexpr bool kBf16Dot = true;
#else
constexpr bool kBf16Dot = false;
#endif

constexpr bool is_quantized(Dtype dtype) { return dtype == Dtype::q8 || dtype == Dtype::q4; }

// The distance between the rows of a chunk.
constexpr size_t staged_bytes(Dtype dtype) {
  if (is_quantized(dtype)) return sizeof(QuantizedChunk);
  return dtype == Dtype::bf16 && kBf16Dot ? kChunk * 2 + 64 : kStride * sizeof(float);
}

FORERUN_INLINE void quantize_block(const float* x, int weight_offset, QuantizedChunk& out, int b) {
  F peak = {}, total = {};
  for (int i = 0; i < kBlock; i += kLanes) peak = greater(peak, magnitude(load<F>(x + i)));
  peak = greatest(peak);
  F inverse = peak < 1e-30f ? F{} : 127.f / peak;
  for (int i = 0; i < kBlock; i += kLanes) {
    F scaled = load<F>(x + i) * inverse;
    total += nearest(scaled);  // whole numbers, so the order is free
    store(out.quants + b * kBlock + i, __builtin_convertvector(nearest_int(scaled), Bytes));
  }
  total = across(total, [](F a, F c) { return a + c; });
  out.blocks[b].scale = peak[0] / 127.f + total[0] * 0.f;  // NaN in the block reaches the output
  out.blocks[b].offset = int32_t(0u - uint32_t(nearest_int(total)[0]) * weight_offset);
}

void stage(const Packed& matrix, const float* x, int row, int rows, uint8_t* staged) {
  const Dtype dtype = matrix.dtype;
  for (int k = 0; k < matrix.inputs; k += kChunk, x += kChunk) {
    uint8_t* out = staged + (size_t(k / kChunk) * rows + row) * staged_bytes(dtype);
    const int size = lesser(kChunk, padded(matrix.inputs) - k);
    if (is_quantized(dtype)) {
      for (int b = 0; b < size / kBlock; b++)
        quantize_block(x + b * kBlock, dtype == Dtype::q4 ? 8 : kQ8Offset, *(QuantizedChunk*)out, b);
    } else if (dtype == Dtype::bf16) {
      for (int i = 0; i < size; i += kLanes) {
        U bits = round_bf16(load<F>(x + i));
        if (kBf16Dot) store(out + i * 2, __builtin_convertvector(bits >> 16, Halves));
        else store(out + i * 4, bits);
      }
    } else {
      memcpy(out, x, size * sizeof(float));
    }
  }
}

}  // namespace
}  // namespace forerun
