// The one thread pool of the process.
#pragma once

#include <algorithm>
#include <climits>
#include <mutex>

#include "runtime/memory.h"

namespace forerun {

class Pool;

// Exclusive use of the pool, by the caller and `threads - 1` workers, for a run of parallel loops.
class Team {
 public:
  explicit Team(int threads);
  // For short work between passes: the last team's threads, or the caller alone if they are in use.
  // It has no scratch.
  Team();

  // Calls body(index, worker) once for each index, on at most `limit` threads. `body` must not throw.
  // Each thread starts on a contiguous share, so that it streams through memory, and then takes from
  // the ends of others', so that a thread that the system has put aside holds up at most one index.
  template <class Body>
  void for_each(int count, const Body& body, int limit = INT_MAX) {
    run(count, std::min({threads_, count, limit}), &body,
        [](const void* f, int index, int worker) { (*(const Body*)f)(index, worker); });
  }

  int threads() const { return threads_; }  // `worker` is below this
  Scratch& scratch(int worker);             // size it outside of for_each
  Scratch& staging();

 private:
  void run(int count, int shares, const void* body, void (*call)(const void*, int, int));

  Pool& pool_;
  std::unique_lock<std::mutex> lock_;
  int threads_;
};

}  // namespace forerun
