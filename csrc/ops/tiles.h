// The inner loops: a few rows of activations times up to one chunk of one panel.
//
// Each weight is loaded and unpacked once for all rows of a tile, with one accumulator for each
// row and vector of outputs. While the arithmetic takes less time than the weights take to arrive,
// another row is free, so the tiles keep memory busy by prefetching as they go.
#pragma once

namespace forerun {
namespace {

struct Tile {
  const uint8_t* weights;
  const uint8_t* staged;
  int inputs;
  float* sums;  // (rows, kPanel)
  size_t sums_stride;
  bool fresh;       // start from zero, not from `sums`
  uintptr_t ahead;  // where prefetching starts
  int pace;         // how far it moves for every 64 bytes of weights read
};

// How many vectors of outputs a tile of this many rows works on at once.
constexpr int tile_width(int rows) {
  int width = kPanel / kLanes;
  while (width > 2 && rows * width > kAccumulators) width /= 2;
  return width;
}

#define FORERUN_EACH(index, count) FORERUN_UNROLL for (int index = 0; index < count; index++)

// A core that reads memory in one stream may wait for it longer than one that reads several. So a
// spread prefetch walks each window of this many bytes as four streams, a cache line at a time.
constexpr uintptr_t kSpreadWindow = 32 << 10;

template <bool spread>
FORERUN_INLINE void prefetch_line(uintptr_t address) {
  const uintptr_t line = address % kSpreadWindow / 64;
  if (spread) address += line % 4 * (kSpreadWindow / 4) + line / 4 * 64 - line * 64;
  __builtin_prefetch((const void*)address);
}

template <int bytes, bool spread>
FORERUN_INLINE void prefetch(uintptr_t& ahead, int pace) {
  if constexpr (bytes < 64) {
    prefetch_line<spread>(ahead);
    ahead += pace / (64 / bytes);
  } else {
    FORERUN_EACH(line, bytes / 64) {
      prefetch_line<spread>(ahead);
      ahead += pace;
    }
  }
}

template <Dtype dtype, int R, bool spread>
void float_tile(const Tile& tile) {
  constexpr int C = tile_width(R);
  constexpr int step = dtype == Dtype::bf16 ? 2 : 1, size = dtype == Dtype::f16 ? 2 : 4;
  constexpr size_t stride = staged_bytes(dtype);
  uintptr_t ahead = tile.ahead;
  const int pace = tile.pace, inputs = tile.inputs;
  for (int column = 0; column < kPanel; column += C * kLanes) {
    float* out = tile.sums + column;
    F sums[R][C];
    FORERUN_EACH(r, R) FORERUN_EACH(c, C)
      sums[r][c] = tile.fresh ? F{} : load<F>(out + r * tile.sums_stride + c * kLanes);
    const uint8_t *w = tile.weights + column * size, *x = tile.staged;
    auto multiply_add = [&](int offset, auto weight) __attribute__((always_inline)) {
      F weights[C];
      FORERUN_EACH(c, C) weights[c] = weight(w + c * kLanes * size);
      FORERUN_EACH(r, R) {
        F value = splat(load<float>(x + r * stride + offset));
        FORERUN_EACH(c, C) sums[r][c] = fma(weights[c], value, sums[r][c]);
      }
    };
    for (int k = 0; k < inputs; k += step, w += kPanel * size) {
      prefetch<C * kLanes * size, spread>(ahead, pace);
      if constexpr (dtype != Dtype::bf16) {
        multiply_add(0, [](const uint8_t* at) { return load_floats<dtype>(at); });
        x += 4;
      } else {
#ifdef FORERUN_BF16_DOT
        U weights[C];
        FORERUN_EACH(c, C) weights[c] = load<U>(w + c * kLanes * size);
        FORERUN_EACH(r, R) {
          I pair = splat(load<int32_t>(x + r * stride));
          FORERUN_EACH(c, C) sums[r][c] = dot_bf16(sums[r][c], weights[c], pair);
        }
        x += 4;
#else
        // The odd input comes first, as it does in the dot product instruction.
        multiply_add(4, [](const uint8_t* at) { return (F)(load<U>(at) & 0xffff0000); });
        asm("" : "+r"(w));  // loading the pair again costs less than the registers to keep it
        multiply_add(0, [](const uint8_t* at) { return (F)(load<U>(at) << 16); });
        x += 8;
#endif
      }
    }
    FORERUN_EACH(r, R) FORERUN_EACH(c, C) store(out + r * tile.sums_stride + c * kLanes, sums[r][c]);
  }
}

// A block's integer sum is exact in any order. Those sums have first call on the registers; the
// float sums are touched once a block, and stay in L1 if the tile is too tall for both.
template <Dtype dtype, int R, bool spread>
void quantized_tile(const Tile& tile) {
  constexpr int C = tile_width(R);
  constexpr bool q4 = dtype == Dtype::q4, in_registers = 2 * R * C <= kAccumulators;
#ifdef FORERUN_SHORT_Q4_SUMS
  constexpr bool offset_first = false;
#else
  constexpr bool offset_first = q4 || kQ8Offset != 0;
#endif
  const auto* x = (const QuantizedChunk*)tile.staged;
  uintptr_t ahead = tile.ahead;
  const int pace = tile.pace, blocks = tile.inputs / kBlock;
  for (int column = 0; column < kPanel; column += C * kLanes) {
    float* out = tile.sums + column;
    F sums[R][C];
    FORERUN_EACH(r, R) FORERUN_EACH(c, C) {
      if constexpr (in_registers) sums[r][c] = tile.fresh ? F{} : load<F>(out + r * kPanel + c * kLanes);
      else if (tile.fresh) store(out + r * kPanel + c * kLanes, F{});
    }
    const uint8_t* block = tile.weights;
    for (int b = 0; b < blocks; b++, block += block_bytes(dtype)) {
      if (column == 0) prefetch<64, spread>(ahead, pace);
      I dots[R][C];
      FORERUN_EACH(r, R) FORERUN_EACH(c, C)
        dots[r][c] = offset_first ? splat(x[r].blocks[b].offset) : I{};
      auto dot = [&](int group, const U* weights) __attribute__((always_inline)) {
        FORERUN_EACH(r, R) {
          I four = splat(load<int32_t>(x[r].quants + b * kBlock + group * 4));
          FORERUN_EACH(c, C) {
            dots[r][c] = q4 ? dot_q4(dots[r][c], weights[c], four) : dot_q8(dots[r][c], weights[c], four);
#ifdef FORERUN_SHORT_Q4_SUMS
            asm("" : "+x"(dots[r][c]));  // or the compiler regroups the sums, and spills them
#endif
          }
        }
      };
      FORERUN_EACH(group, (q4 ? 4 : 8)) {
        prefetch<C * kLanes * 4, spread>(ahead, pace);
        const uint8_t* w = block + kScaleBytes + (group * kPanel + column) * 4;
        U weights[C];
        FORERUN_EACH(c, C) weights[c] = load<U>(w + c * kLanes * 4) & (q4 ? 0x0f0f0f0f : ~0u);
        dot(group, weights);
        if constexpr (q4) {
          FORERUN_EACH(c, C) weights[c] = load<U>(w + c * kLanes * 4) >> 4 & 0x0f0f0f0f;
          dot(group + 4, weights);
        }
      }
      F scales[C];
      FORERUN_EACH(c, C) scales[c] = from_f16(load<Halves>(block + (column + c * kLanes) * 2));
      if constexpr (!in_registers) asm("" : "+r"(out));  // or the compiler keeps copies on the stack
      FORERUN_EACH(r, R) {
        F scale = splat(x[r].blocks[b].scale);
        FORERUN_EACH(c, C) {
#ifdef FORERUN_SHORT_Q4_SUMS
          if constexpr (q4) dots[r][c] = widen(dots[r][c]) + x[r].blocks[b].offset;
#endif
          float* sum = out + r * kPanel + c * kLanes;
          F dot = __builtin_convertvector(dots[r][c], F);
          if constexpr (in_registers) sums[r][c] = fma(dot, scales[c] * scale, sums[r][c]);
          else store(sum, fma(dot, scales[c] * scale, load<F>(sum)));
        }
      }
    }
    if constexpr (in_registers)
      FORERUN_EACH(r, R) FORERUN_EACH(c, C) store(out + r * kPanel + c * kLanes, sums[r][c]);
  }
}

constexpr int max_rows(Dtype dtype) { return is_quantized(dtype) ? kIntRows : kFloatRows; }

template <Dtype dtype, bool spread, size_t... index>
FORERUN_INLINE void run_tile(const Tile& tile, int rows, std::index_sequence<index...>) {
  if constexpr (is_quantized(dtype)) {
    static constexpr void (*tiles[])(const Tile&) = {quantized_tile<dtype, index + 1, spread>...};
    tiles[rows - 1](tile);
  } else {
    static constexpr void (*tiles[])(const Tile&) = {float_tile<dtype, index + 1, spread>...};
    tiles[rows - 1](tile);
  }
}

// Splits any number of rows evenly over tiles. The first tile brings the weights into L1 for the
// others, and each prefetches its share of the `bytes` that come next, so memory never idles.
template <Dtype dtype>
class Tiling {
 public:
  explicit Tiling(int rows)
      : count_(ceil_div(rows, max_rows(dtype))), rows_(rows / count_), longer_(rows % count_),
        pace_(ceil_div(64, count_)) {}

  bool single() const { return count_ == 1; }

  template <bool spread = false>
  FORERUN_INLINE void run(Tile tile, size_t bytes) const {
    tile.pace = pace_;
    for (int i = 0; i < count_; i++) {
      int rows = rows_ + (i < longer_);
      run_tile<dtype, spread>(tile, rows, std::make_index_sequence<max_rows(dtype)>());
      tile.staged += rows * staged_bytes(dtype);
      tile.sums += rows * tile.sums_stride;
      tile.ahead += bytes * pace_ / 64;
    }
  }

 private:
  int count_, rows_, longer_, pace_;
};

}  // namespace
}  // namespace forerun
