#include "runtime/cache.h"

#include <cstring>

#include "runtime/require.h"

namespace forerun {

CacheShape::CacheShape(const std::vector<std::pair<int, int>>& heads_and_sizes, Dtype dtype) : dtype(dtype) {
  require(!heads_and_sizes.empty() && heads_and_sizes.size() <= 4096, "a cache needs from 1 to 4096 layers");
  require(dtype == Dtype::f32 || dtype == Dtype::f16, "a cache is f32 or f16");
  const size_t slots_bytes = kPage * (dtype == Dtype::f32 ? 4 : 2);
  for (const auto& [kv_heads, head_dim] : heads_and_sizes) {
    require(kv_heads > 0 && head_dim > 0 && int64_t(kv_heads) * head_dim <= kMaxSize,
            "a layer needs from 1 to 2^24 values in the keys of a token");
    const size_t key_bytes = head_dim * slots_bytes, head_bytes = key_bytes + padded(head_dim) * slots_bytes;
    layers.push_back({kv_heads, head_dim, page_bytes, key_bytes, head_bytes});
    page_bytes += kv_heads * head_bytes;
  }
}

Pages Pages::fork(int slots) const {
  Pages copy(*this);
  copy.shrink(slots);
  return copy;
}

void Pages::shrink(int slots) {
  require(slots >= 0 && size_t(slots) <= pages_.size() * kPage, "the cache has no such slot");
  pages_.resize(ceil_div(slots, kPage));
}

void Pages::claim(int begin, int end) {
  require(begin >= 0 && begin <= end && end <= kMaxSize && size_t(begin) <= pages_.size() * kPage,
          "the cache has no such slot");
  for (size_t page = begin / kPage; page < size_t(ceil_div(end, kPage)); page++) {
    if (page == pages_.size()) {
      pages_.push_back(allocate(shape_.page_bytes));
    } else if (pages_[page].use_count() > 1) {
      Memory own = allocate(shape_.page_bytes);
      memcpy(own.get(), pages_[page].get(), shape_.page_bytes);
      pages_[page] = own;
    }
  }
}

template <class Stored>
void Pages::copy_slot(int from, int to) {
  const int a = from % kPage, b = to % kPage;
  const auto* source = (const Stored*)pages_[from / kPage].get();
  auto* target = (Stored*)pages_[to / kPage].get();
  for (const LayerShape& layer : shape_.layers) {
    const size_t size = layer.head_dim, values = layer.key_bytes / sizeof(Stored);
    const size_t step = layer.head_bytes / sizeof(Stored);
    auto key = [&](int slot, size_t i) { return (slot / kPanel * size + i) * kPanel + slot % kPanel; };
    for (int head = 0; head < layer.kv_heads; head++, source += step, target += step) {
      for (size_t i = 0; i < size; i++) target[key(b, i)] = source[key(a, i)];
      for (size_t i = 0; i < size; i += kPanel)
        memcpy(target + values + i * kPage + b * kPanel, source + values + i * kPage + a * kPanel,
               kPanel * sizeof(Stored));
    }
  }
}

void Pages::gather(const std::vector<int>& slots, int first) {
  require(first >= 0, "the cache has no such slot");
  int least = first;
  for (int slot : slots) {
    require(slot >= least && size_t(slot) < pages_.size() * kPage, "slots must ascend within the cache");
    least = slot + 1;
  }
  claim(first, first + int(slots.size()));
  for (int to = first; int from : slots) {
    if (from != to) shape_.dtype == Dtype::f32 ? copy_slot<float>(from, to) : copy_slot<uint16_t>(from, to);
    to++;
  }
}

}  // namespace forerun
