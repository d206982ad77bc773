// Activations in the form that the tiles broadcast them from.
#pragma once

namespace forerun {
namespace {

constexpr int kChunkBlocks = kChunk / kBlock;

// One chunk of one row, as int8 blocks. `offset` cancels the offset of the stored weights.
struct QuantizedChunk {
  int8_t quants[kChunk];
  struct {
    float scale;
    int32_t offset;
  } blocks[kChunkBlocks];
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

FORERUN_INLINE void quantize_chunk(const float* x, int blocks, int weight_offset, QuantizedChunk& out) {
  F parts[kChunkBlocks] = {};
  float peaks[kChunkBlocks], inverses[kChunkBlocks], totals[kChunkBlocks];
  for (int b = 0; b < blocks; b++)
    for (int i = b * kBlock; i < (b + 1) * kBlock; i += kLanes)
      parts[b] = greater(parts[b], magnitude(load<F>(x + i)));
  reduce_blocks(parts, peaks, [](F a, F b) { return greater(a, b); });
  for (int b = 0; b < kChunkBlocks; b++) inverses[b] = 127.f / greater(peaks[b], 1e-30f);
  for (int b = 0; b < blocks; b++) {
    F total = {};
    for (int i = b * kBlock; i < (b + 1) * kBlock; i += kLanes) {
      F scaled = load<F>(x + i) * inverses[b];
      total += nearest(scaled);
      store(out.quants + i, __builtin_convertvector(nearest_int(scaled), Bytes));
    }
    parts[b] = total;
  }
  reduce_blocks(parts, totals, [](F a, F b) { return a + b; });  // of whole numbers, so exact
  for (int b = 0; b < blocks; b++) {
    out.blocks[b].scale = peaks[b] / 127.f + totals[b] * 0.f;  // NaN in the block reaches the output
    out.blocks[b].offset = totals[b] == totals[b] ? -int32_t(totals[b]) * weight_offset : 0;
  }
}

void stage(const Packed& matrix, const float* x, int row, int rows, uint8_t* staged) {
  const Dtype dtype = matrix.dtype;
  for (int k = 0; k < matrix.inputs; k += kChunk, x += kChunk) {
    uint8_t* out = staged + (size_t(k / kChunk) * rows + row) * staged_bytes(dtype);
    const int size = lesser(kChunk, padded(matrix.inputs) - k);
    if (is_quantized(dtype)) {
      quantize_chunk(x, size / kBlock, dtype == Dtype::q4 ? 8 : kQ8Offset, *(QuantizedChunk*)out);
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
