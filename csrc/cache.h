// The storage of a KV cache: pages that copies share until one of them writes.
#pragma once

#include <vector>

#include "kernels.h"
#include "memory.h"

namespace forerun {

struct CacheShape {
  CacheShape(int layers, int kv_heads, int head_dim, Dtype dtype);
  bool operator==(const CacheShape&) const = default;

  size_t element_bytes() const { return dtype == Dtype::f32 ? 4 : 2; }
  size_t key_bytes() const { return kPage * head_dim * element_bytes(); }
  size_t head_bytes() const { return key_bytes() + kPage * padded(head_dim) * element_bytes(); }
  size_t layer_bytes() const { return kv_heads * head_bytes(); }
  size_t page_bytes() const { return layers * layer_bytes(); }

  int layers, kv_heads, head_dim;
  Dtype dtype;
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
