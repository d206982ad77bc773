// The table of kernels that is compiled once for each instruction set, and their arguments.
//
// Every table gives the same bits. Each output is summed in one fixed order, whatever the row
// count, tile, thread or vector width, so a token's logits never depend on what is scored with it.
#pragma once

#include "layouts.h"

namespace forerun {

// Activations are staged as [chunk of kChunk inputs][row]. The spare 16 floats keep the rows of a
// tile out of each other's cache sets.
constexpr int kStride = kChunk + 16;

// A cache page holds kPage slots. For each layer and head it has the keys as two panels
// [dimension][slot], then the values as panels [slot][dimension].
constexpr int kPage = 64;
constexpr int kMaxQueries = 24;  // per attention task, so that their scores stay in L2

static constexpr size_t staged_floats(int rows, int inputs) {
  return size_t(rows) * ceil_div(inputs, kChunk) * kStride;
}

enum class Epilogue {
  store,
  add,     // to what the output holds: a residual connection
  swiglu,  // each panel is 16 gates, then the 16 values that their SiLU scales
  geglu,   // the same with GELU
  // For gates and values in different formats: the sums are gates, and the output holds the values.
  silu_times,
  gelu_times,
};
static constexpr bool is_gated(Epilogue e) { return e == Epilogue::swiglu || e == Epilogue::geglu; }
static constexpr bool reads_output(Epilogue e) { return e != Epilogue::store && !is_gated(e); }

// What becomes of each sum of a product once it has its bias, in this order.
struct Finish {
  float scale = 1;
  float softcap = 0;  // 0 for none
  Epilogue epilogue = Epilogue::store;
};

struct NormView {
  const float* weight = nullptr;  // padded; null for no norm
  float eps = 0;
};

struct Product {
  Packed weights;
  const uint8_t* staged;
  int rows;
  const float* bias;  // may be null
  Finish finish;
  float* out;
  size_t out_stride;
  bool long_shares;  // whether each thread reads enough in a row to prefetch far ahead
};

// Where one token of a pass sits. Its first `direct` positions are in the slots of the same
// number; the rest, up to its own, are in `tail`.
struct Place {
  uint8_t* const* pages;
  int position, slot, direct;
  const int* tail;
};

// Scratch for `remember` and `attend`, over a cache of this many slots.
static constexpr size_t attention_floats(int head_dim, int slots) {
  return staged_floats(kMaxQueries, head_dim) + staged_floats(kMaxQueries, slots);
}

struct Attention {
  int heads, kv_heads, head_dim;
  int window;     // 0 for none
  float scale;    // of each query
  float softcap;  // of each score; 0 for none
  Dtype cache_dtype;
  size_t layer_offset, key_bytes, head_bytes;
  NormView query_norm, key_norm;
  const Place* places;
  int pairs;               // RoPE turns dimension i with i + pairs, for each i below this
  const float* rotations;  // (rows, 2 * pairs + 1): cosines, sines, and a factor for the queries
  float* qkv;              // queries, keys and values, each part padded
  size_t qkv_stride;
  float* out;
  size_t out_stride;
};

struct Kernels {
  const char* name;
  // Packs up to 16 rows of a row-major f32, bf16 or f16 matrix into half a panel.
  void (*pack)(const Packed&, int half, const uint8_t* source, Dtype source_dtype, int rows);
  // The same from quantised blocks, into a matrix in their format.
  void (*repack)(const Packed&, int half, const uint8_t* source, Quant, int rows);
  void (*unpack)(const Packed&, int output, float scale, float* values);
  void (*normalize)(const float* x, const float* weight, int size, float eps, float* out);
  // Converts one padded row of activations to what `multiply` wants for these weights.
  void (*stage)(const Packed&, const float* x, int row, int rows, uint8_t* staged);
  void (*multiply)(const Product&, int panel);
  // Normalises and rotates one head's queries and key, and writes its key and value to the cache.
  void (*remember)(const Attention&, int kv_head, int row, float* scratch);
  // Queries are numbered row * group + head within the group, and must share a cache.
  void (*attend)(const Attention&, int kv_head, int first_query, int queries, float* scratch);
  // False if the scores hold NaN or +inf, or nothing but -inf.
  bool (*softmax)(const float* scores, int size, float scale, float* probs);
  uint32_t (*read)(const uint8_t* data, size_t bytes, int streams);
};

extern const Kernels kPortable, kAvx2, kAvx512, kAvx512Bf16, kNeon;

}  // namespace forerun
