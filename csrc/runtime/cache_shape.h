// What each layer of a model keeps in a cache, and where.
#pragma once

#include <array>
#include <vector>

#include "kernels.h"

namespace forerun {

// An attention layer's part of a page.
struct KeysAndValues {
  bool operator==(const KeysAndValues&) const = default;

  int kv_heads, head_dim;
  int window = 0;  // the positions that a token sees; 0 is all
  bool keeps_past = false;  // even beyond the window, so that the cache can go back to any length
  size_t offset = 0;
  HeadLayout head = {};

  PageKind kind() const { return window && !keeps_past ? kSliding : kWhole; }
};

struct CacheShape {
  // Fills in the offsets.
  CacheShape(std::vector<KeysAndValues> attention, std::vector<ConvolutionShape> convolutions,
             std::vector<DeltaShape> deltas, CacheDtype dtype);
  bool operator==(const CacheShape&) const = default;

  std::vector<KeysAndValues> attention;
  std::vector<ConvolutionShape> convolutions;
  std::vector<DeltaShape> deltas;
  std::array<size_t, kPageKinds> page_bytes = {};
  int window = 0;  // the longest, of the layers that forget
  size_t state_floats = 0, record_floats = 0;
};

}  // namespace forerun
