#include "runtime/cache_shape.h"

#include <algorithm>
#include <utility>

#include "runtime/require.h"

namespace forerun {

namespace {

constexpr size_t kMaxLayers = 4096;
constexpr int kMaxTaps = 64;

bool fits(int count, int size) {
  return count > 0 && size > 0 && size <= kMaxSize && int64_t(count) * padded(size) <= kMaxSize;
}

// Makes room at the end, and returns where that starts.
size_t append(size_t& end, size_t size) { return std::exchange(end, end + size); }

}  // namespace

CacheShape::CacheShape(std::vector<KeysAndValues> a, std::vector<ConvolutionShape> c, std::vector<DeltaShape> d, CacheDtype dtype)
    : attention(std::move(a)), convolutions(std::move(c)), deltas(std::move(d)) {
  const size_t layers = std::max({attention.size(), convolutions.size(), deltas.size()});
  require(layers > 0 && layers <= kMaxLayers, "a cache needs from 1 to 4096 layers");
  for (KeysAndValues& layer : attention) {
    require(fits(layer.kv_heads, layer.head_dim), "a layer needs from 1 to 2^24 values in the keys of a token");
    require(layer.window >= 0 && layer.window <= kMaxSize, "a window holds at most 2^24 positions");
    layer.head = head_layout(dtype, layer.head_dim);
    layer.offset = append(page_bytes[layer.kind()], layer.kv_heads * layer.head.bytes);
    if (layer.kind() == kSliding) window = std::max(window, layer.window);
  }
  for (ConvolutionShape& layer : convolutions) {
    require(fits(layer.taps, layer.channels) && layer.taps <= kMaxTaps, "a convolution needs from 1 to 64 taps");
    layer.state_at = append(state_floats, size_t(layer.taps - 1) * padded(layer.channels));
    layer.record_at = append(record_floats, padded(layer.channels));
  }
  for (DeltaShape& layer : deltas) {
    require(fits(layer.key_heads, layer.key_dim) && fits(layer.heads, layer.value_dim) &&
                fits(layer.key_dim, layer.value_dim) && layer.heads % layer.key_heads == 0,
            "the heads of a delta net do not fit each other");
    layer.state_at = append(state_floats, size_t(layer.heads) * layer.key_dim * padded(layer.value_dim));
    layer.keys_at = append(record_floats, layer.key_heads * padded(layer.key_dim));
    layer.updates_at = append(record_floats, layer.heads * padded(layer.value_dim));
    layer.decays_at = append(record_floats, padded(layer.heads));
  }
}

}  // namespace forerun
