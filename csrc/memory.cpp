#include "memory.h"

#include <sys/mman.h>

#include <cstdlib>
#include <new>

namespace forerun {

// AddressSanitizer sees an overrun only if each allocation is its own, from the heap.
#ifdef __SANITIZE_ADDRESS__
constexpr size_t kMapFrom = SIZE_MAX, kAlignment = 1;
#else
constexpr size_t kMapFrom = 256 << 10, kAlignment = 64;
#endif
constexpr size_t kHugePage = 2 << 20;

Memory allocate(size_t bytes) {
  if (bytes < kMapFrom) {
    // Aligned by hand: posix_memalign fragments glibc's heap, and a server's memory then creeps.
    void* base = calloc(bytes + kAlignment, 1);
    if (!base) throw std::bad_alloc();
    return Memory((uint8_t*)base + -uintptr_t(base) % kAlignment, [base](uint8_t*) { free(base); });
  }
  const size_t length = bytes + kHugePage;
  void* base = mmap(nullptr, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (base == MAP_FAILED) throw std::bad_alloc();
  uint8_t* data = (uint8_t*)base + -uintptr_t(base) % kHugePage;
#ifdef MADV_HUGEPAGE
  madvise(data, bytes, MADV_HUGEPAGE);
#endif
  return Memory(data, [base, length](uint8_t*) { munmap(base, length); });
}

float* Scratch::floats(size_t count) {
  if (count > count_) {
    memory_.reset(), count_ = 0;
    memory_ = allocate(count * sizeof(float)), count_ = count;
  }
  return (float*)memory_.get();
}

}  // namespace forerun
