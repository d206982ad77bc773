// Counts how often the pool runs each index, over loops of many sizes on teams of many sizes.
// Results alone would not show a task that ran twice, if it wrote the same values again.
#include <atomic>
#include <chrono>
#include <cstdio>
#include <random>
#include <thread>

#include "runtime/pool.h"

using namespace forerun;
using namespace std::chrono_literals;

namespace {

// Some tasks stall, so that others' threads take over their shares.
bool runs_each_index_once(Team& team, int count, int limit, unsigned stalls_every) {
  std::vector<std::atomic<int>> runs(count), busy(team.threads());
  std::vector<int> results(count);  // not atomic, so that ThreadSanitizer sees a missing order
  std::atomic<bool> sound{true};
  team.for_each(count, [&](int index, int worker) {
    if (worker >= std::min(limit, team.threads()) || busy.at(worker)++) sound = false;
    if ((index + 1) % stalls_every == 0) std::this_thread::sleep_for(50us);
    runs.at(index)++, results[index] = index;
    busy[worker]--;
  }, limit);
  for (int index = 0; index < count; index++) sound = sound && runs[index] == 1 && results[index] == index;
  return sound;
}

// No task ends until all have started, so this returns only if every sleeping thread is woken.
bool wakes_every_thread(Team& team) {
  std::this_thread::sleep_for(100ms);
  const auto deadline = std::chrono::steady_clock::now() + 20s;
  std::atomic<int> started{0};
  team.for_each(team.threads(), [&](int, int) {
    for (started++; started < team.threads() && std::chrono::steady_clock::now() < deadline;) std::this_thread::sleep_for(1ms);
  });
  return std::chrono::steady_clock::now() < deadline;
}

}  // namespace

int main() {
  std::minstd_rand random(1);
  for (int threads : {2, 64, 3, 16, 1, 64, 7}) {
    Team team(threads);
    if (!wakes_every_thread(team)) return printf("some of %d threads slept through a loop\n", threads), 1;
    for (int loop = 0; loop < 1000; loop++) {
      const int count = random() % (loop % 3 ? 2 * threads : 400), limit = loop % 4 ? INT_MAX : 1 + random() % threads;
      if (!runs_each_index_once(team, count, limit, loop % 5 ? UINT_MAX : 5 + random() % 60))
        return printf("a loop of %d on %d threads did not run each index once\n", count, threads), 1;
    }
  }
  puts("each index ran once");
}
