// The sizes of packed matrices, and of the quantised blocks that they can be filled from.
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

}  // namespace forerun
