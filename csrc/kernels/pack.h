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

// Writes one block of kLanes outputs, from `column` on. w[k] holds input k of each.
FORERUN_INLINE void write_block(const F* w, Dtype dtype, uint8_t* block, int column) {
  constexpr int kLine = kPanel * 4;
  uint8_t *words = block + column * 4, *quants = words + kPanel * 2, *halves = block + column * 2;
  if (dtype == Dtype::f32) {
    for (int k = 0; k < kBlock; k++) store(words + k * kLine, w[k]);
  } else if (dtype == Dtype::f16) {
    for (int k = 0; k < kBlock; k++) store(halves + k * kPanel * 2, saturate_f16(w[k]));
  } else if (dtype == Dtype::bf16) {
    for (int k = 0; k < kBlock; k += 2)
      store(words + k / 2 * kLine, round_bf16(w[k]) >> 16 | round_bf16(w[k + 1]));
  } else if (dtype == Dtype::q8) {
    Scale scale(extreme(w) / -128.f);
    store(halves, to_f16(scale.value));
    for (int g = 0; g < 8; g++) store(quants + g * kLine, four_bytes(w + 4 * g, scale.inverse, 128));
  } else {
    // Searching for the scale of least squared error made SmolLM2-1.7B's output worse, not better.
    Scale scale(extreme(w) / -8.f);
    store(halves, to_f16(scale.value));
    for (int g = 0; g < 4; g++)
      store(quants + g * kLine, four_bytes(w + 4 * g, scale.inverse, 8) |
                                    four_bytes(w + 16 + 4 * g, scale.inverse, 8) << 4);
  }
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
      write_block(w, matrix.dtype, block, half % 2 * kHalfPanel + first);
    }
  }
}

void pack(const Packed& matrix, int half, const uint8_t* source, Dtype from, int rows) {
  if (from == Dtype::f32) pack_from<Dtype::f32>(matrix, half, source, rows);
  else if (from == Dtype::f16) pack_from<Dtype::f16>(matrix, half, source, rows);
  else pack_from<Dtype::bf16>(matrix, half, source, rows);
}

float read_weight(Dtype dtype, const uint8_t* block, int column, int k) {
  auto half = [&](int index) { return from_f16(Halves{load<uint16_t>(block + index * 2)})[0]; };
  auto byte = [&](int i) { return block[kPanel * 2 + (i / 4 * kPanel + column) * 4 + i % 4]; };
  switch (dtype) {
    case Dtype::f32: return load<float>(block + (k * kPanel + column) * 4);
    case Dtype::f16: return half(k * kPanel + column);
    case Dtype::q8: return half(column) * float(byte(k) - 128);
    case Dtype::q4: return half(column) * float((byte(k % 16) >> k / 16 * 4 & 15) - 8);
    default: {
      uint32_t bits = load<uint32_t>(block + (k / 2 * kPanel + column) * 4) >> k % 2 * 16 << 16;
      return load<float>(&bits);
    }
  }
}

void unpack(const Packed& matrix, int output, float* values) {
  const uint8_t* panel = matrix.data + output / kPanel * matrix.panel_bytes;
  for (int k = 0; k < padded(matrix.inputs); k++)
    values[k] = read_weight(matrix.dtype, panel + k / kBlock * block_bytes(matrix.dtype),
                            output % kPanel, k % kBlock);
}

}  // namespace
}  // namespace forerun
