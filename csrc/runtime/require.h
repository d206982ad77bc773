#pragma once

#include <stdexcept>

namespace forerun {

// Checks what Python passed in. A failure reaches the caller as a ValueError.
inline void require(bool holds, const char* message) {
  if (!holds) throw std::invalid_argument(message);
}

constexpr int kMaxSize = 1 << 24;  // of any dimension, so that sums and paddings fit an int

}  // namespace forerun
