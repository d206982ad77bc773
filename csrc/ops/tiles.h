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

// A core that reads memory in one stream may wait for it longer than one that reads several. So a
// spread prefetch walks each window of this many bytes as four streams, a cache line at a time.
constexpr uintptr_t kSpreadWindow = 32 << 10;

// A prefetch into L1 holds one of its few miss buffers until the line arrives, and the arithmetic of
// several rows then waits behind it. So those prefetch into L2. On Zen 4 that made the products of 8
// rows in q8 cost what one row's do, in place of 1.5 times as much. It has not been timed on Arm.
constexpr bool prefetches_into_l2([[maybe_unused]] int rows, [[maybe_unused]] bool spread) {
#ifdef __x86_64__
  return rows > 1 && !spread;
#else
  return false;
#endif
}

template <int R, bool spread>
FORERUN_INLINE void prefetch_line(uintptr_t address) {
  constexpr int kLocality = prefetches_into_l2(R, spread) ? 2 : 3;
  const uintptr_t line = address % kSpreadWindow / 64;
  if (spread) address += line % 4 * (kSpreadWindow / 4) + line / 4 * 64 - line * 64;
  __builtin_prefetch((const void*)address, 0, kLocality);
}

template <int bytes, int R, bool spread>
FORERUN_INLINE void prefetch(uintptr_t& ahead, int pace) {
  if constexpr (bytes < 64) {
    prefetch_line<R, spread>(ahead);
    ahead += pace / (64 / bytes);
  } else {
    FORERUN_EACH(line, bytes / 64) {
      prefetch_line<R, spread>(ahead);
      ahead += pace;
    }
  }
}

template <Dtype dtype, int R, bool spread>
void float_tile(const Tile& tile) {
  constexpr int C = tile_width(R);
  constexpr int step = dtype == Dtype::bf16 ? 2 : 1, size = dtype == Dtype::f16 ? 2 : 4;
  constexpr size_t stride = staged_bytes<dtype>();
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
      prefetch<C * kLanes * size, R, spread>(ahead, pace);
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

// The integer sums have first call on the registers. The float sums are touched once for each
// scale, and stay in L1 if the tile is too tall for both.
// Inlined, it loses half its speed to spills.
template <Dtype dtype, int R, bool spread, bool packed = true>
__attribute__((noinline)) void quantized_tile(const Tile& tile) {
  using From = std::conditional_t<packed, Format<dtype>, Unpacked<dtype>>;
  constexpr int C = tile_width(R), kScaleBytes = block_bytes(dtype) - From::kScalesAt;
  constexpr bool in_registers = 2 * R * C <= kAccumulators;
  const auto* x = (const QuantizedChunk<dtype>*)tile.staged;
  uintptr_t ahead = tile.ahead;
  const int pace = tile.pace, blocks = tile.inputs / kBlock;
  if constexpr (packed && header_bytes(dtype) != 0) prefetch<header_bytes(dtype), R, spread>(ahead, pace);
  for (int column = 0; column < kPanel; column += C * kLanes) {
    float* out = tile.sums + column;
    F sums[R][C];
    FORERUN_EACH(r, R) FORERUN_EACH(c, C) {
      if constexpr (in_registers) sums[r][c] = tile.fresh ? F{} : load<F>(out + r * kPanel + c * kLanes);
      else if (tile.fresh) store(out + r * kPanel + c * kLanes, F{});
    }
    const uint8_t *header = tile.weights, *block = header + packed * header_bytes(dtype);
    for (int b = 0; b < blocks; b++, block += packed ? block_bytes(dtype) : Unpacked<dtype>::kBytes) {
      if (packed && column == 0) prefetch<kScaleBytes, R, spread>(ahead, pace);
      FORERUN_EACH(part, From::kParts) {
        auto start = [&](int r) __attribute__((always_inline)) { return kExcess<dtype> ? splat(x[r].blocks[b].offsets[part]) : I{}; };
        auto levels = [&](int group, U* weights) __attribute__((always_inline)) {
          if (packed && group * From::kLines % kGroups < From::kLines) prefetch<C * kLanes * 4, R, spread>(ahead, pace);
          FORERUN_EACH(c, C) weights[c] = From::levels({header, block, column + c * kLanes}, group);
        };
        I dots[R][C];
        dot_groups<kGroups / From::kParts>(x, b, part * kGroups / From::kParts, dots, start, levels);
        F scales[C], minimums[C];
        FORERUN_EACH(c, C) {
          const Reading at{header, block, column + c * kLanes};
          scales[c] = From::scale(at, part);
          if constexpr (From::kMinimum) minimums[c] = From::minimum(at);
        }
        if constexpr (!in_registers) asm("" : "+r"(out));  // or the compiler keeps copies on the stack
        FORERUN_EACH(r, R) {
          const F scale = splat(x[r].blocks[b].scale);
          FORERUN_EACH(c, C) {
            float* stored = out + r * kPanel + c * kLanes;
            F sum = in_registers ? sums[r][c] : load<F>(stored);
            if constexpr (From::kMinimum) sum = fma(minimums[c], splat(x[r].blocks[b].total), sum);
            sum = fma(__builtin_convertvector(dots[r][c], F), scales[c] * scale, sum);
            if constexpr (in_registers) sums[r][c] = sum;
            else store(stored, sum);
          }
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

  template <bool spread = false>
  FORERUN_INLINE void run(Tile tile, size_t bytes) const {
    tile.pace = pace_;
    for (int i = 0; i < count_; i++) {
      int rows = rows_ + (i < longer_);
      run_tile<dtype, spread>(tile, rows, std::make_index_sequence<max_rows(dtype)>());
      tile.staged += rows * staged_bytes<dtype>();
      tile.sums += rows * tile.sums_stride;
      tile.ahead += bytes * pace_ / 64;
    }
  }

 private:
  int count_, rows_, longer_, pace_;
};

// The same for many rows, from a chunk that is unpacked first. Rows left over read the packed one.
template <Dtype dtype>
void run_unpacked(Tile tile, int rows, size_t bytes) {
  alignas(64) uint8_t chunk[kChunkBlocks * Unpacked<dtype>::kBytes];
  Unpacked<dtype>::fill(chunk, tile.weights, tile.inputs / kBlock);
  const uint8_t* const packed = tile.weights;
  tile.weights = chunk;
  const int count = rows / kIntRows, lines = ceil_div(int(bytes), 64 * count);
  for (int i = 0; i < count; i++) {
    for (int line = 0; line < lines; line++, tile.ahead += 64) prefetch_line<kIntRows, false>(tile.ahead);
    quantized_tile<dtype, kIntRows, false, false>(tile);
    tile.staged += kIntRows * staged_bytes<dtype>();
    tile.sums += kIntRows * tile.sums_stride;
  }
  tile.weights = packed;
  if (rows % kIntRows) Tiling<dtype>(rows % kIntRows).run(tile, 0);
}

}  // namespace
}  // namespace forerun
