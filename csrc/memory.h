// Zeroed, aligned memory, on huge pages where the system has them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

namespace forerun {

using Memory = std::shared_ptr<uint8_t>;

Memory allocate(size_t bytes);

// Lays a model's matrices end to end, so that small ones share huge pages and the prefetch that
// runs off the end of one lands in the next.
class Arena {
 public:
  Memory take(size_t bytes);

 private:
  Memory slab_;
  size_t used_ = 0, size_ = 0;
};

// Working memory that only grows. Growing loses what it held.
class Scratch {
 public:
  float* floats(size_t count);

 private:
  Memory memory_;
  size_t count_ = 0;
};

}  // namespace forerun
