// Zeroed, aligned memory, on huge pages where the system has them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <vector>

namespace forerun {

using Memory = std::shared_ptr<uint8_t>;

Memory allocate(size_t bytes);

// Working memory that only grows. Growing loses what it held.
class Scratch {
 public:
  float* floats(size_t count);

 private:
  Memory memory_;
  size_t count_ = 0;
};

// Blocks of one size that come back when they are dropped, since touching fresh memory takes longer
// than filling it. They hold whatever was last written to them.
class Recycler : public std::enable_shared_from_this<Recycler> {
 public:
  explicit Recycler(size_t bytes) : bytes_(bytes) {}
  Memory take();

 private:
  const size_t bytes_;
  std::mutex mutex_;
  std::vector<Memory> spare_;
  size_t made_ = 0;
};

}  // namespace forerun
