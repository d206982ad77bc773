// Packing and quantising weights at load, and reading one row back for an embedding.
#pragma once

namespace forerun {
namespace {

template <int start>
struct Zip {
  static constexpr int pick(int lane) { return start + lane / 2 + lane % 2 * kLanes; }
};

// A square transpose is log2(kLanes) perfect shuffles.
FORERUN_INLINE void transpose(F* rows) {
  FORERUN_UNROLL for (int round = 1; round < kLanes; round *= 2) {
    F next[kLanes];
    FORERUN_UNROLL for (int i = 0; i < kLanes / 2; i++) {
      next[2 * i] = Shuffle<Zip<0>>::of(rows[i], rows[i + kLanes / 2]);
      next[2 * i + 1] = Shuffle<Zip<kLanes / 2>>::of(rows[i], rows[i + kLanes / 2]);
    }
    FORERUN_UNROLL for (int i = 0; i < kLanes; i++) rows[i] = next[i];
  }
}

template <Dtype dtype>
FORERUN_INLINE F load_floats(const uint8_t* from) {
  if constexpr (dtype == Dtype::f32) return load<F>(from);
  if constexpr (dtype == Dtype::f16) return from_f16(load<Halves>(from));
  return (F)(__builtin_convertvector(load<Halves>(from), U) << 16);
}

template <Dtype from>
void pack_from(const Packed& matrix, int half, const uint8_t* source, int rows) {
  constexpr size_t size = from == Dtype::f32 ? 4 : 2;
  const size_t row_bytes = matrix.inputs * size;
  uint8_t* block = matrix.data + half / 2 * matrix.panel_bytes;
  for (int k = 0; k < matrix.inputs; k += kBlock, block += block_bytes(matrix.dtype)) {
    const uint8_t* corner = source + k * size;
    size_t stride = row_bytes;
    uint8_t edge[kHalfPanel * kBlock * size];
    if (int width = lesser(kBlock, matrix.inputs - k); width < kBlock || rows < kHalfPanel) {
      memset(edge, 0, sizeof edge);
      for (int r = 0; r < rows; r++) memcpy(edge + r * kBlock * size, corner + r * stride, width * size);
      corner = edge, stride = kBlock * size;
    }
    for (int first = 0; first < kHalfPanel; first += kLanes) {
      F w[kBlock];
      for (int part = 0; part < kBlock; part += kLanes) {
        FORERUN_UNROLL for (int r = 0; r < kLanes; r++)
          w[part + r] = load_floats<from>(corner + (first + r) * stride + part * size);
        transpose(w + part);
      }
      const int column = half % 2 * kHalfPanel + first;
      with_format(matrix.dtype, [&]<Dtype to>() { Format<to>::write(w, block, column); });
    }
  }
}

void pack(const Packed& matrix, int half, const uint8_t* source, Dtype from, int rows) {
  if (from == Dtype::f32) pack_from<Dtype::f32>(matrix, half, source, rows);
  else if (from == Dtype::f16) pack_from<Dtype::f16>(matrix, half, source, rows);
  else pack_from<Dtype::bf16>(matrix, half, source, rows);
}

void unpack(const Packed& matrix, int output, float scale, float* values) {
  const uint8_t* panel = matrix.data + output / kPanel * matrix.panel_bytes;
  with_format(matrix.dtype, [&]<Dtype dtype>() {
    for (int k = 0; k < padded(matrix.inputs); k++)
      values[k] = Format<dtype>::read(panel + k / kBlock * block_bytes(dtype), output % kPanel, k % kBlock) * scale;
  });
}

}  // namespace
}  // namespace forerun
