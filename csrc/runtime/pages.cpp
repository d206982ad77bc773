#include "runtime/pages.h"

#include <algorithm>
#include <cstring>

namespace forerun {

namespace {

template <int per_word>
void move_slot(const KeysAndValues& layer, const uint8_t* source, int from, uint8_t* target, int to) {
  const HeadLayout head = layer.head;
  for (int word = 0; word < head.key_words; word++) memmove(target + key_at(head, to, word), source + key_at(head, from, word), 4);
  for (int i = 0, size = padded(layer.head_dim); i < size; i += kPanel) {
    const uint8_t* old = source + value_at<per_word>(head, from, i);
    uint8_t* moved = target + value_at<per_word>(head, to, i);
    for (int word = 0; word < kPanel; word++) memmove(moved + word * 4, old + word * 4, 4 / per_word);
  }
  if (head.dtype == CacheDtype::i16)
    for (auto scale_at : {key_scale_at, value_scale_at}) memmove(target + scale_at(head, to), source + scale_at(head, from), sizeof(float));
}

}  // namespace

Pages::Pages(const CacheShape& shape, PageKind kind) : page_bytes_(shape.page_bytes[kind]) {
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

void Pages::move(int from, int to) {
  if (!layers_.empty()) copy_slot(pages_[from / kPage].get(), from, pages_[to / kPage].get(), to);
}

void Pages::copy_slot(const uint8_t* source, int from, uint8_t* target, int to) const {
  for (const KeysAndValues& layer : layers_)
    for (int head = 0; head < layer.kv_heads; head++) {
      const size_t offset = layer.offset + head * layer.head.bytes;
      const auto move_head = layer.head.dtype == CacheDtype::f32 ? move_slot<1> : move_slot<2>;
      move_head(layer, source + offset, from, target + offset, to);
    }
}

void Pages::drop_from(int slot) {
  if (!layers_.empty()) pages_.resize(ceil_div(slot, kPage));
}

void Pages::drop_before(int slot) {
  if (layers_.empty() || slot < kPage) return;
  pages_.resize(std::max(pages_.size(), size_t(slot / kPage)));
  for (; dropped_ < slot / kPage; dropped_++) pages_[dropped_].reset();
}

void Pages::clear_from(int slot) {
  if (layers_.empty() || slot % kPage == 0) return;
  Memory own = allocate(page_bytes_);
  for (int i = 0; i < slot % kPage; i++) copy_slot(pages_[slot / kPage].get(), i, own.get(), i);
  pages_[slot / kPage] = own;
}

Memory Pages::page(int slot) const { return slot >= 0 && size_t(slot / kPage) < pages_.size() ? pages_[slot / kPage] : nullptr; }

std::vector<uint8_t*> Pages::table() const {
  std::vector<uint8_t*> table;
  for (const Memory& page : pages_) table.push_back(page.get());
  return table;
}

}  // namespace forerun
