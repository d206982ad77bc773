// Activations in the form that the tiles broadcast them from.
#pragma once

namespace forerun {
namespace {

constexpr int kChunkBlocks = kChunk / kBlock;

// One chunk of one row, as int8 blocks.
template <Dtype dtype>
struct QuantizedChunk {
  int8_t quants[kChunk];
  struct {
    float scale;
    union {
      int32_t offsets[Format<dtype>::kParts];  // which cancel the kZero of the weights' levels
      float total;                             // of the block, which a minimum multiplies
    };
  } blocks[kChunkBlocks];
};

#ifdef FORERUN_BF16_DOT
constexpr bool kBf16Dot = true;
#else
constexpr bool kBf16Dot = false;
#endif

// The distance between the rows of a chunk.
template <Dtype dtype>
constexpr size_t staged_bytes() {
  if constexpr (is_quantized(dtype)) return sizeof(QuantizedChunk<dtype>);
  return dtype == Dtype::bf16 && kBf16Dot ? kChunk * 2 + 64 : kStride * sizeof(float);
}

// What the dot product leaves in each level, for the offsets to cancel.
template <Dtype dtype>
constexpr int kExcess = Format<dtype>::kBits == 8 ? kQ8Offset : Format<dtype>::kZero;

template <int first>
struct EveryOther {
  static constexpr int pick(int lane) { return first + 2 * lane; }
};

// Combines the lanes of each of a chunk's vectors into one number, for all blocks at once. Only
// for operations whose order cannot matter.
template <class Combine>
FORERUN_INLINE void reduce_blocks(F* blocks, float* results, Combine combine) {
  int count = kChunkBlocks;
  FORERUN_UNROLL for (int lanes = kLanes; lanes > 1; lanes /= 2, count = greater(1, count / 2))
    FORERUN_UNROLL for (int i = 0; i < count; i += 2) {
      F a = blocks[i], b = blocks[lesser(i + 1, count - 1)];
      blocks[i / 2] = combine(Shuffle<EveryOther<0>>::of(a, b), Shuffle<EveryOther<1>>::of(a, b));
    }
  memcpy(results, blocks, kChunkBlocks * sizeof(float));
}

// What a block's scale must bring within 127. AVX2 adds the products of two neighbours in 16 bits,
// so with levels up to 255, their sum counts too.
template <Dtype dtype>
FORERUN_INLINE F extent(F x) {
  return Format<dtype>::kBits == 8 ? greater(magnitude(x), magnitude(x + Shuffle<Swap<1>>::of(x, x))) : magnitude(x);
}

template <Dtype dtype>
FORERUN_INLINE void quantize_chunk(const float* x, int blocks, QuantizedChunk<dtype>& out) {
  F parts[kChunkBlocks] = {};
  float peaks[kChunkBlocks], inverses[kChunkBlocks], totals[kChunkBlocks];
  for (int b = 0; b < blocks; b++)
    for (int i = b * kBlock; i < (b + 1) * kBlock; i += kLanes) parts[b] = greater(parts[b], extent<dtype>(load<F>(x + i)));
  reduce_blocks(parts, peaks, [](F a, F b) { return greater(a, b); });
  for (int b = 0; b < kChunkBlocks; b++) inverses[b] = 127.f / greater(peaks[b], 1e-30f);
  for (int b = 0; b < blocks; b++) out.blocks[b].scale = peaks[b] / 127.f;
  constexpr int size = kBlock / Format<dtype>::kParts;
  for (int part = 0; part < Format<dtype>::kParts; part++) {
    for (int b = 0; b < blocks; b++) {
      F total = {};
      for (int i = b * kBlock + part * size; i < b * kBlock + (part + 1) * size; i += kLanes) {
        F scaled = load<F>(x + i) * inverses[b];
        total += nearest(scaled);
        store(out.quants + i, to_bytes(nearest_int(scaled)));
      }
      parts[b] = total;
    }
    reduce_blocks(parts, totals, [](F a, F b) { return a + b; });  // of whole numbers, so exact
    for (int b = 0; b < blocks; b++) {
      auto& block = out.blocks[b];
      block.scale += totals[b] * 0.f;  // NaN in the block reaches the output
      if (Format<dtype>::kMinimum) block.total = totals[b] * block.scale;
      else block.offsets[part] = totals[b] == totals[b] ? -int32_t(totals[b]) * kExcess<dtype> : 0;
    }
  }
}

template <Dtype dtype>
void stage_as(int inputs, const float* x, int row, int rows, uint8_t* staged) {
  for (int k = 0; k < inputs; k += kChunk, x += kChunk) {
    uint8_t* out = staged + (size_t(k / kChunk) * rows + row) * staged_bytes<dtype>();
    const int size = lesser(kChunk, padded(inputs) - k);
    if constexpr (is_quantized(dtype)) {
      quantize_chunk(x, size / kBlock, *(QuantizedChunk<dtype>*)out);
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

void stage(const Packed& matrix, const float* x, int row, int rows, uint8_t* staged) {
  with_format(matrix.dtype, [&]<Dtype dtype>() { stage_as<dtype>(matrix.inputs, x, row, rows, staged); });
}

}  // namespace
}  // namespace forerun
