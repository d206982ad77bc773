#include "runtime/memory.h"

#include <sys/mman.h>
#include <unistd.h>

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
  const size_t page = sysconf(_SC_PAGESIZE), length = (bytes + page - 1) / page * page;
  void* base = mmap(nullptr, length + kHugePage, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (base == MAP_FAILED) throw std::bad_alloc();
  // What aligning leaves over is given back, since `ulimit -v` would count it.
  const size_t skipped = -uintptr_t(base) % kHugePage;
  uint8_t* data = (uint8_t*)base + skipped;
  if (skipped) munmap(base, skipped);
  munmap(data + length, kHugePage - skipped);
#ifdef MADV_HUGEPAGE
  madvise(data, bytes, MADV_HUGEPAGE);
#endif
  return Memory(data, [length](uint8_t* mapped) { munmap(mapped, length); });
}

float* Scratch::floats(size_t count) {
  if (count > count_) {
    memory_.reset(), count_ = 0;
    memory_ = allocate(count * sizeof(float)), count_ = count;
  }
  return (float*)memory_.get();
}

Memory Recycler::take() {
  Memory block;
  {
    std::lock_guard lock(mutex_);
    if (spare_.empty()) {
      spare_.reserve(made_ + 1);  // so that giving one back cannot fail
      spare_.push_back(allocate(bytes_)), made_++;
    }
    block = std::move(spare_.back());
    spare_.pop_back();
  }
  return Memory(block.get(), [block, self = shared_from_this()](uint8_t*) {
    std::lock_guard lock(self->mutex_);
    self->spare_.push_back(block);
  });
}

}  // namespace forerun
