#include "cache.h"

#include <cstring>

#include "require.h"

namespace forerun {

CacheShape::CacheShape(int layers, int kv_heads, int head_dim, Dtype dtype)
    : layers(layers), kv_heads(kv_heads), head_dim(head_dim), dtype(dtype) {
  require(layers > 0 && layers <= 4096 && kv_heads > 0 && kv_heads <= 4096,
          "a cache needs from 1 to 4096 layers and heads");
  require(head_dim > 0 && head_dim <= kMaxHeadDim && head_dim % 2 == 0,
          "head_dim must be even, and at most 256");
  require(dtype == Dtype::f32 || dtype == Dtype::f16, "a cache is f32 or f16");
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
      pages_.push_back(allocate(shape_.page_bytes()));
    } else if (pages_[page].use_count() > 1) {
      Memory own = allocate(shape_.page_bytes());
      memcpy(own.get(), pages_[page].get(), shape_.page_bytes());
      pages_[page] = own;
    }
  }
}

template <class Stored>
void Pages::copy_slot(int from, int to) {
  const int size = shape_.head_dim, a = from % kPage, b = to % kPage;
  const size_t values = shape_.key_bytes() / sizeof(Stored), step = shape_.head_bytes() / sizeof(Stored);
  const auto* source = (const Stored*)pages_[from / kPage].get();
  auto* target = (Stored*)pages_[to / kPage].get();
  auto key = [&](int slot, int i) { return (slot / kPanel * size + i) * kPanel + slot % kPanel; };
  for (int head = 0; head < shape_.layers * shape_.kv_heads; head++, source += step, target += step) {
    for (int i = 0; i < size; i++) target[key(b, i)] = source[key(a, i)];
    for (int i = 0; i < size; i += kPanel)
      memcpy(target + values + i * kPage + b * kPanel, source + values + i * kPage + a * kPanel,
             kPanel * sizeof(Stored));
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
