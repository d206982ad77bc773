// Keys and values, in pages that copies share until one of them writes.
#pragma once

#include <vector>

#include "runtime/cache_shape.h"
#include "runtime/memory.h"

namespace forerun {

// The pages of one kind. The caller checks all slots.
class Pages {
 public:
  Pages(const CacheShape& shape, PageKind kind);

  // Makes slots up to `end` exist, and those from `begin` this copy's own to write.
  void claim(int begin, int end);
  void move(int from, int to);  // one slot, into a claimed one
  void drop_from(int slot);
  void drop_before(int slot);
  void clear_from(int slot);  // zeroes the rest of its page, in a page of its own

  int first_slot() const { return dropped_ * kPage; }
  Memory page(int slot) const;  // null if there is none
  std::vector<uint8_t*> table() const;  // null where a page has been dropped

 private:
  void copy_slot(const uint8_t* source, int from, uint8_t* target, int to) const;

  std::vector<KeysAndValues> layers_;
  size_t page_bytes_;
  std::vector<Memory> pages_;
  int dropped_ = 0;
};

}  // namespace forerun
