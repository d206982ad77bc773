// Zeroed, aligned memory, on huge pages where the system has them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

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

}  // namespace forerun
