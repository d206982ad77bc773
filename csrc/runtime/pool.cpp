#include "runtime/pool.h"

#include <pthread.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <thread>

#include "runtime/require.h"

namespace forerun {
namespace {

constexpr int kMaxThreads = 1024;
// Long enough to span the Python between two passes. After it, an idle engine uses no CPU.
constexpr auto kSpin = std::chrono::microseconds(1500);

// Returns true now and then, after offering the core to whatever else is waiting for it.
bool relax(unsigned& spins) {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
  if (++spins % 512) return false;
  std::this_thread::yield();
  return true;
}

// The indices that one thread has yet to do: front in the low half of a word, back in the high.
struct alignas(128) Share {
  std::atomic<uint64_t> range{0};
  std::atomic<bool> asleep{false};
  std::mutex mutex;
  std::condition_variable wake;
  Scratch scratch;

  static bool empty(uint64_t range) { return uint32_t(range) == range >> 32; }

  bool take(bool front, int& index) {
    for (uint64_t seen = range.load(); !empty(seen);)
      if (range.compare_exchange_weak(seen, front ? seen + 1 : seen - (uint64_t(1) << 32))) {
        index = front ? uint32_t(seen) : (seen >> 32) - 1;
        return true;
      }
    return false;
  }

  void wait() {
    auto deadline = std::chrono::steady_clock::now() + kSpin;
    for (unsigned spins = 0; empty(range.load());)
      if (relax(spins) && std::chrono::steady_clock::now() > deadline) {
        std::unique_lock lock(mutex);
        asleep = true;
        wake.wait(lock, [&] { return !empty(range.load()); });
        asleep = false;
        return;
      }
  }
};

}  // namespace

class Pool {
 public:
  // Never destroyed, since its threads outlive main(). A forked child starts a new one.
  static Pool& instance() {
    static Pool* pool = [] {
      pthread_atfork(nullptr, nullptr, [] { pool = new Pool; });
      return new Pool;
    }();
    return *pool;
  }

  void grow(int wanted) {
    for (; workers < wanted; workers++) {
      shares[workers] = std::make_unique<Share>();
      std::thread([this, worker = workers] {
        for (;;) shares[worker]->wait(), work(worker);
      }).detach();
    }
  }

  // The loop's body is read only after an index is taken, and so cannot change underfoot.
  void work(int worker) {
    int finished = 0, index;
    const int team = threads.load();
    for (int i = 0; i < team; i++)
      for (Share& share = *shares[(worker + i) % team]; share.take(i == 0, index); finished++)
        call(body, index, worker);
    if (finished) left -= finished;
  }

  std::mutex mutex;
  std::unique_ptr<Share> shares[kMaxThreads] = {std::make_unique<Share>()};
  int workers = 1;
  Scratch staging;
  alignas(128) std::atomic<int> threads{1};
  const void* body = nullptr;
  void (*call)(const void*, int, int) = nullptr;
  std::atomic<int> left{0};
};

Team::Team(int threads) : pool_(Pool::instance()), lock_(pool_.mutex), threads_(threads) {
  require(threads >= 1 && threads <= kMaxThreads, "threads must be from 1 to 1024");
  pool_.grow(threads);
  pool_.threads = threads;
}

int Team::workers() const { return pool_.workers; }
Scratch& Team::scratch(int worker) { return pool_.shares[worker]->scratch; }
Scratch& Team::staging() { return pool_.staging; }

void Team::run(int count, const void* body, void (*call)(const void*, int, int)) {
  if (threads_ == 1 || count <= 1) {
    for (int index = 0; index < count; index++) call(body, index, 0);
    return;
  }
  pool_.body = body, pool_.call = call;
  pool_.left.store(count, std::memory_order_relaxed);
  auto bound = [&](int t) { return (uint64_t(count) * t + threads_ - 1) / threads_; };
  for (int t = threads_ - 1; t >= 0; t--) {
    Share& share = *pool_.shares[t];
    share.range = bound(t) | bound(t + 1) << 32;
    if (share.asleep && bound(t) < bound(t + 1)) {
      std::lock_guard lock(share.mutex);
      share.wake.notify_one();
    }
  }
  pool_.work(0);
  for (unsigned spins = 0; pool_.left.load();) relax(spins);
}

}  // namespace forerun
