// The sizes of packed matrices, of the quantised blocks that they can be filled from, and of caches.
#pragma once

#include <cstddef>
#include <cstdint>

namespace forerun {

// A matrix is stored as panels of kPanel outputs, so that a vector lane is one output and nothing
// is ever summed across lanes. A panel is a run of chunks of kChunk inputs, of which the last may
// be short. A chunk is a header, in some formats, and then blocks of kBlock inputs, laid out as the
// format's file in formats/ says.
constexpr int kPanel = 32;
constexpr int kHalfPanel = kPanel / 2;
constexpr int kBlock = 32;
constexpr int kChunk = 256;

enum class Dtype { f32, bf16, f16, q8, q4, q5, q4_1, q5_1, q4_k, q5_k, q6_k, iq4, mxfp4 };

constexpr struct {
  const char* name;
  int block_bytes, header_bytes;  // for each output
} kFormats[] = {
    {"f32", 128, 0}, {"bf16", 64, 0}, {"f16", 64, 0},  {"q8", 34, 0},   {"q4", 18, 0},   {"q5", 22, 0},
    {"q4_1", 20, 0}, {"q5_1", 24, 0}, {"q4_k", 18, 4}, {"q5_k", 22, 4}, {"q6_k", 26, 2}, {"iq4", 18, 2},
    {"mxfp4", 18, 0},
};
constexpr int kNumFormats = sizeof kFormats / sizeof *kFormats;
constexpr int kNumWritable = int(Dtype::q5) + 1;  // floats can be packed into these first ones

// GGUF's types. Two share a format where that loses nothing and adds at most a tenth to their size.
enum class Quant { q8_0, q4_0, q4_1, q5_0, q5_1, q4_k, q5_k, q6_k, iq4_nl, iq4_xs, mxfp4 };

constexpr struct {
  const char* name;
  int inputs, bytes;  // of one stored block
  Dtype dtype;
} kQuants[] = {
    {"q8_0", 32, 34, Dtype::q8},      {"q4_0", 32, 18, Dtype::q4},     {"q4_1", 32, 20, Dtype::q4_1},
    {"q5_0", 32, 22, Dtype::q5},      {"q5_1", 32, 24, Dtype::q5_1},   {"q4_k", 256, 144, Dtype::q4_k},
    {"q5_k", 256, 176, Dtype::q5_k},  {"q6_k", 256, 210, Dtype::q6_k}, {"iq4_nl", 32, 18, Dtype::iq4},
    {"iq4_xs", 256, 136, Dtype::iq4}, {"mxfp4", 32, 17, Dtype::mxfp4},
};
constexpr int kNumQuants = sizeof kQuants / sizeof *kQuants;

// These are static so that no file can end up calling a copy built for a wider instruction set.
static constexpr int ceil_div(int n, int step) { return (n + step - 1) / step; }
static constexpr int padded(int n) { return ceil_div(n, kPanel) * kPanel; }
static constexpr bool is_quantized(Dtype dtype) { return dtype >= Dtype::q8; }
static constexpr size_t block_bytes(Dtype dtype) { return kPanel * kFormats[int(dtype)].block_bytes; }
static constexpr size_t header_bytes(Dtype dtype) { return kPanel * kFormats[int(dtype)].header_bytes; }
// Of the first `inputs` of a panel.
static constexpr size_t span_bytes(Dtype dtype, int inputs) {
  return ceil_div(inputs, kChunk) * header_bytes(dtype) + ceil_div(inputs, kBlock) * block_bytes(dtype);
}

struct Packed {
  uint8_t* data;
  size_t panel_bytes;
  Dtype dtype;
  int inputs;  // before padding
};

constexpr int kPage = 64;  // the slots in a page of a cache

// In i16, each key and each value is 16-bit levels and a float scale.
enum class CacheDtype { f32, i16 };

// One head's part of a page: its keys as panels [dimension][slot], its values as panels
// [slot][dimension], and any scales, those of the keys first. In i16, two neighbours along the first
// index share a 32-bit word. All places are in bytes.
struct HeadLayout {
  bool operator==(const HeadLayout&) const = default;

  CacheDtype dtype = CacheDtype::f32;
  int per_word = 1, key_words = 0;
  size_t values_at = 0, scales_at = 0, bytes = 0;
};

static constexpr HeadLayout head_layout(CacheDtype dtype, int head_dim) {
  const int per_word = dtype == CacheDtype::f32 ? 1 : 2, key_words = ceil_div(head_dim, per_word);
  const size_t values_at = size_t(key_words) * kPage * 4, scales_at = values_at + size_t(padded(head_dim)) / per_word * kPage * 4;
  return {dtype, per_word, key_words, values_at, scales_at, scales_at + (dtype == CacheDtype::f32 ? 0 : 2 * kPage * sizeof(float))};
}
static constexpr size_t key_at(const HeadLayout& head, unsigned slot, size_t word) {
  return ((slot % kPage / kPanel * head.key_words + word) * kPanel + slot % kPanel) * 4;
}
template <int per_word>
static constexpr size_t value_at(const HeadLayout& head, unsigned slot, size_t dimension) {
  const size_t line = (dimension / kPanel * kPage + slot % kPage) / per_word;
  return head.values_at + (line * kPanel + dimension % kPanel) * 4 + slot % per_word * 2;
}
static constexpr size_t key_scale_at(const HeadLayout& head, unsigned slot) { return head.scales_at + slot % kPage * sizeof(float); }
static constexpr size_t value_scale_at(const HeadLayout& head, unsigned slot) { return key_scale_at(head, slot) + kPage * sizeof(float); }

}  // namespace forerun
