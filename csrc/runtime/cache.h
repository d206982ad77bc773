// The storage of a KV cache: pages that copies share until one of them writes.
#pragma once

#include <utility>
#include <vector>

#include "kernels.h"
#include "runtime/memory.h"

namespace forerun {

// One layer's part of a page.
struct LayerShape {
  bool operator==(const LayerShape&) const = default;

  int kv_heads, head_dim;
  size_t offset, key_bytes, head_bytes;
};

struct CacheShape {
  CacheShape(const std::vector<std::pair<int, int>>& heads_and_sizes, Dtype dtype);
  bool operator==(const CacheShape&) const = default;

  std::vector<LayerShape> layers;
  Dtype dtype;
  size_t page_bytes = 0;
};

class Pages {
 public:
  explicit Pages(const CacheShape& shape) : shape_(shape) {}

  Pages fork(int slots) const;
  void shrink(int slots);
  // Makes slots up to `end` exist, and those from `begin` this cache's own to write.
  void claim(int begin, int end);
  // Moves these ascending slots down to `first`, `first + 1`, ...
  void gather(const std::vector<int>& slots, int first);

  const CacheShape& shape() const { return shape_; }
  const std::vector<Memory>& pages() const { return pages_; }

 private:
  template <class Stored>
  void copy_slot(int from, int to);

  CacheShape shape_;
  std::vector<Memory> pages_;
};

}  // namespace forerun
