// The indices of all loops are numbered in one sequence that never restarts. So a loop starts with
// one store, whatever the number of threads, and a thread that comes late to it finds nothing to take.
#include "runtime/pool.h"

#include <pthread.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <thread>

#include "runtime/require.h"

namespace forerun {
namespace {

using Clock = std::chrono::steady_clock;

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

// Moves a counter one past the greater of itself and `begin`, unless that would pass `end`.
bool advance(std::atomic<uint64_t>& counter, uint64_t begin, uint64_t end, uint64_t& number) {
  for (uint64_t seen = counter.load(); (number = std::max(seen, begin)) < end;)
    if (counter.compare_exchange_weak(seen, number + 1)) return true;
  return false;
}

struct Loop {
  uint64_t begin, end;
  int shares;

  uint64_t bound(int share) const { return begin + ((end - begin) * share + shares - 1) / shares; }
};

struct Worker {
  // How far its share has been claimed, and how many of those claims were other threads'.
  alignas(128) std::atomic<uint64_t> claimed{0}, stolen{0};
  alignas(128) std::atomic<bool> asleep{false};
  std::mutex mutex;
  std::condition_variable wake;
  Scratch scratch;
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

  int threads() const { return threads_; }

  void resize(int wanted) {
    for (; started_ < wanted; started_++) {
      workers[started_] = std::make_unique<Worker>();
      std::thread([this, worker = started_] { serve(worker); }).detach();
    }
    threads_ = wanted;
  }

  void run(int count, int shares, const void* body, void (*call)(const void*, int, int)) {
    const Loop loop{end_, end_ + count, shares};
    body_ = body, call_ = call;
    left_.store(count, std::memory_order_relaxed);
    begin_.store(loop.begin, std::memory_order_release);
    shares_.store(shares, std::memory_order_release);
    end_ = loop.end;
    wake_children(0);
    work(loop, 0);
    // A share whose owner and helpers were all put aside falls to the caller.
    for (unsigned spins = 0; left_.load();)
      if (relax(spins))
        for (int share = 1; share < shares; share++) report(steal(loop, share, 0));
  }

  std::mutex mutex;
  std::unique_ptr<Worker> workers[kMaxThreads] = {std::make_unique<Worker>()};
  Scratch staging;

 private:
  [[noreturn]] void serve(int worker) {
    for (uint64_t seen = 0;;) {
      seen = wait(worker, seen);
      wake_children(worker);
      // In the reverse order of their writing. If either is a later loop's, `begin` shows it.
      const int shares = shares_;
      if (const Loop loop{begin_, seen, shares}; loop.begin < loop.end && worker < shares) work(loop, worker);
    }
  }

  // For a loop after the one that ended at `seen`, of a team that this worker is in.
  uint64_t wait(int worker, uint64_t seen) {
    auto is_called = [&] { return end_ != seen && worker < threads_; };
    const auto deadline = Clock::now() + kSpin;
    for (unsigned spins = 0; !is_called();)
      if (relax(spins) && Clock::now() > deadline) {
        Worker& self = *workers[worker];
        std::unique_lock lock(self.mutex);
        self.asleep = true;
        self.wake.wait(lock, is_called);
        self.asleep = false;
      }
    return end_;
  }

  // Each thread wakes two, so that all are up after a few wake-ups' time.
  void wake_children(int worker) {
    for (int child = 2 * worker + 1; child <= 2 * worker + 2 && child < threads_; child++)
      if (Worker& other = *workers[child]; other.asleep) {
        std::lock_guard lock(other.mutex);
        other.wake.notify_one();
      }
  }

  // The loop's body is read only after a claim, and so cannot change underfoot.
  void work(const Loop& loop, int worker) {
    const uint64_t begin = loop.bound(worker), end = loop.bound(worker + 1);
    int done = 0;
    for (uint64_t number; advance(workers[worker]->claimed, begin, end, number); done++)
      call_(body_, int(begin - loop.begin) + done, worker);
    // Only the shares at these distances: for all to look at all would cost more than it evens out.
    for (int distance = 1; distance < loop.shares; distance *= 2) done += steal(loop, (worker + distance) % loop.shares, worker);
    report(done);
  }

  int steal(const Loop& loop, int share, int thief) {
    const uint64_t begin = loop.bound(share), end = loop.bound(share + 1);
    Worker& owner = *workers[share];
    int done = 0;
    for (uint64_t number; advance(owner.claimed, begin, end, number); done++) {
      advance(owner.stolen, begin, end, number);
      call_(body_, int(end - 1 - loop.begin) - int(number - begin), thief);
    }
    return done;
  }

  void report(int done) {
    if (done) left_ -= done;
  }

  int started_ = 1;
  alignas(128) std::atomic<uint64_t> begin_{0}, end_{0};
  std::atomic<int> shares_{1}, threads_{1};
  const void* body_ = nullptr;
  void (*call_)(const void*, int, int) = nullptr;
  alignas(128) std::atomic<int> left_{0};
};

Team::Team(int threads) : pool_(Pool::instance()), lock_(pool_.mutex), threads_(threads) {
  require(threads >= 1 && threads <= kMaxThreads, "threads must be from 1 to 1024");
  pool_.resize(threads);
}

Team::Team() : pool_(Pool::instance()), lock_(pool_.mutex, std::try_to_lock), threads_(lock_ ? pool_.threads() : 1) {}

Scratch& Team::scratch(int worker) { return pool_.workers[worker]->scratch; }
Scratch& Team::staging() { return pool_.staging; }

void Team::run(int count, int shares, const void* body, void (*call)(const void*, int, int)) {
  if (shares > 1) return pool_.run(count, shares, body, call);
  for (int index = 0; index < count; index++) call(body, index, 0);
}

}  // namespace forerun
