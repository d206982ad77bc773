#include "runtime/pages.h"

#include <cstring>

namespace forerun {

Pages::Pages(const CacheShape& shape, PageKind kind) : dtype_(shape.dtype), page_bytes_(shape.page_bytes[kind]) {
  for (const KeysAndValues& layer : shape.attention)
    if (layer.kind() == kind) layers_.push_back(layer);
}

void Pages::claim(int begin, int end) {
  if (layers_.empty() || begin == end) return;
  while (pages_.size() < size_t(ceil_div(end, kPage))) pages_.push_back(allocate(page_bytes_));
  for (int page = begin / kPage; page < ceil_div(end, kPage); page++)
    if (pages_[page].use_count() > 1) {
      Memory own = allocate(page_bytes_);
      memcpy(own.get(), pages_[page].get(), page_bytes_);
      pages_[page] = own;
    }
}

template <class Stored>
void Pages::move_as(int from, int to) {
  const int a = from % kPage, b = to % kPage;
  const auto* source = (const Stored*)pages_[from / kPage].get();
  auto* target = (Stored*)pages_[to / kPage].get();
  for (const KeysAndValues& layer : layers_) {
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

void Pages::move(int from, int to) {
  if (!layers_.empty()) dtype_ == Dtype::f32 ? move_as<float>(from, to) : move_as<uint16_t>(from, to);
}

void Pages::drop_from(int slot) {
  if (!layers_.empty()) pages_.resize(ceil_div(slot, kPage));
}

void Pages::drop_before(int slot) {
  for (; !layers_.empty() && dropped_ < slot / kPage; dropped_++) pages_[dropped_].reset();
}

std::vector<uint8_t*> Pages::table() const {
  std::vector<uint8_t*> table;
  for (const Memory& page : pages_) table.push_back(page.get());
  return table;
}

}  // namespace forerun
