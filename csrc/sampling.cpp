#include "sampling.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

#include "runtime/dispatch.h"
#include "runtime/pool.h"
#include "runtime/require.h"

namespace forerun {
namespace {

class alignas(128) Leaders {
 public:
  explicit Leaders(int count, double floor = 0) : count_(count), bar_(floor) {
    require(count >= 1 && count <= 1024, "rank from 1 to 1024 ids");
    ranking_.first.reserve(count + 1), ranking_.second.reserve(count + 1);  // so that `offer` cannot throw
  }

  double bar() const { return bar_; }  // what a value must beat to enter

  void offer(int id, double value) {
    if (!(value > bar_)) return;
    auto& [ids, values] = ranking_;
    const auto place = std::upper_bound(values.begin(), values.end(), value, std::greater<>()) - values.begin();
    ids.insert(ids.begin() + place, id);
    values.insert(values.begin() + place, value);
    if (ids.size() > count_) ids.pop_back(), values.pop_back();
    if (ids.size() == count_) bar_ = values.back();
  }

  const Ranking& ranking() const { return ranking_; }

 private:
  size_t count_;
  double bar_;
  Ranking ranking_;
};

// Strictly between 0 and 1: the output of SplitMix64 (Steele, Lea and Flood 2014) at step `id`.
double uniform(uint64_t key, uint64_t id) {
  uint64_t z = key + id * 0x9e3779b97f4a7c15;
  z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
  z = (z ^ z >> 27) * 0x94d049bb133111eb;
  return (double(int64_t((z ^ z >> 31) >> 12)) + 0.5) * 0x1p-52;
}

// ln x, from the series of 2 atanh((m - 1) / (m + 1)) for a mantissa m near 1.
double logarithm(double x) {
  int exponent;
  double mantissa = std::frexp(x, &exponent);
  if (mantissa < 0.7071067811865476) mantissa *= 2, exponent--;
  const double s = (mantissa - 1) / (mantissa + 1);
  double series = 0;
  for (int n = 21; n > 0; n -= 2) series = series * s * s + 1.0 / n;
  return 2 * s * series + exponent * 0.6931471805599453;
}

constexpr size_t kRun = 64;

std::span<const float> run_at(std::span<const float> probs, size_t start) {
  return probs.subspan(start, std::min(kRun, probs.size() - start));
}

// A count and not a search, so that it vectorises.
bool any_above(std::span<const float> run, float bar) {
  int count = 0;
  for (float p : run) count += p > bar;
  return count;
}

constexpr size_t kStretch = 8192;  // of the vocabulary, for one task

int stretches(std::span<const float> values) { return int((values.size() + kStretch - 1) / kStretch); }

// body(start, size) of each stretch. They are fixed, so sums do not depend on the threads.
template <class Body>
std::vector<float> each_stretch(Team& team, std::span<const float> values, Body body) {
  std::vector<float> results(stretches(values));
  team.for_each(int(results.size()), [&](int i, int) {
    results[i] = body(i * kStretch, int(std::min(kStretch, values.size() - i * kStretch)));
  });
  return results;
}

// The peak, and the sum of the exponentials relative to it. `weights` may be null.
std::pair<float, float> weigh(Team& team, std::span<const float> scores, float scale, float* weights) {
  const Kernels& k = kernels();
  float peak = -INFINITY;
  for (float each : each_stretch(team, scores, [&](size_t start, int size) { return k.highest(&scores[start], size); }))
    peak = std::max(peak, each);
  const std::vector<float> sums = each_stretch(team, scores, [&](size_t start, int size) {
    alignas(64) float unwanted[kStretch];
    return k.exponentials(&scores[start], size, peak, scale, weights ? weights + start : unwanted);
  });
  return {peak, std::accumulate(sums.begin(), sums.end(), 0.f)};
}

// scan(leaders, start) offers them the run that starts there. Each thread ranks a part of its own.
template <class Scan>
Ranking rank(std::span<const float> values, int count, double floor, Scan scan) {
  Team team;
  const size_t parts = std::clamp(stretches(values), 1, team.threads()), runs = (values.size() + kRun - 1) / kRun;
  std::vector<Leaders> leaders;
  for (size_t part = 0; part < parts; part++) leaders.emplace_back(count, floor);
  team.for_each(int(parts), [&](int part, int) {
    for (size_t run = runs * part / parts; run < runs * (part + 1) / parts; run++) scan(leaders[part], run * kRun);
  });
  for (size_t part = 1; part < parts; part++) {
    const auto& [ids, best] = leaders[part].ranking();
    for (size_t i = 0; i < ids.size(); i++) leaders[0].offer(ids[i], best[i]);
  }
  return leaders[0].ranking();
}

// Sums of these are exact, and so do not depend on their order.
uint64_t fixed_point(double p) { return uint64_t(int64_t(std::min(p, 2.0) * 0x1p60)); }

// The greatest of `values` such that those at or above it weigh `needed`, or else the least.
// Positive floats are ordered as their bits are, so it narrows the bits down instead of sorting.
template <class Weight>
float threshold(std::vector<float> values, uint64_t needed, Weight weight) {
  for (int shift : {20, 10, 0}) {
    auto bucket = [=](float value) { return std::bit_cast<uint32_t>(value) >> shift & 1023; };
    uint64_t weights[1024] = {};
    uint32_t lowest = 1023, chosen = 0;
    for (float value : values) {
      weights[bucket(value)] += weight(value);
      lowest = std::min(lowest, bucket(value)), chosen = std::max(chosen, bucket(value));
    }
    for (; chosen > lowest && weights[chosen] < needed; chosen--) needed -= weights[chosen];
    std::erase_if(values, [&](float value) { return bucket(value) != chosen; });
  }
  return values.front();
}

std::vector<float> at_least(std::span<const float> probs, float floor) {
  std::vector<float> found;
  const float bar = std::nextafter(floor, 0.f);
  for (size_t start = 0; start < probs.size(); start += kRun)
    if (const auto run = run_at(probs, start); any_above(run, bar)) {
      size_t count = found.size();
      found.resize(count + run.size());
      for (float p : run) found[count] = p, count += p > bar;
      found.resize(count);
    }
  return found;
}

uint64_t mass(const std::vector<float>& values, float floor) {
  uint64_t sum = 0;
  for (float value : values) sum += fixed_point(value) * (value >= floor);
  return sum;
}

}  // namespace

void truncate(std::span<float> probs, int64_t top_k, double top_p, double min_p) {
  const bool has_top_k = top_k > 0 && size_t(top_k) < probs.size(), few = has_top_k && top_k <= 128;
  const std::vector<double> leaders = top(probs, few ? int(top_k) : 1).second;
  require(!leaders.empty() && leaders[0] < 1.5 && top_p >= 0 && top_p <= 1 && min_p >= 0 && min_p <= 1,
          "these are not probabilities");
  const float min_p_floor = float(leaders[0] * min_p);
  // Together, tokens below this weigh less than top-p drops.
  const float negligible = float(leaders[0] * (1 - top_p) / double(probs.size()));
  float floor = few ? float(leaders.back()) : has_top_k ? 0 : std::max(min_p_floor, negligible);
  const std::vector<float> values = at_least(probs, floor);
  if (has_top_k && !few) floor = threshold(values, top_k, [](float) { return 1; });
  if (top_p < 1) {
    const double total = has_top_k ? double(mass(values, floor)) * 0x1p-60 : 1;
    floor = std::max(floor, threshold(values, fixed_point(top_p * total), fixed_point));
  }
  floor = std::max(floor, min_p_floor);
  const float scale = float(0x1p60 / double(mass(values, floor)));
  for (float& p : probs) p *= p >= floor ? scale : 0.f;
}

bool softmax(std::span<const float> scores, float scale, float* probs) {
  Team team;
  const float share = 1.f / weigh(team, scores, scale, probs).second;
  team.for_each(stretches(scores), [=](int i, int) {
    for (float& p : std::span(probs + i * kStretch, std::min(kStretch, scores.size() - i * kStretch))) p *= share;
  });
  return share > 0 && !scores.empty();
}

double log_total(std::span<const float> scores) {
  Team team;
  const auto [peak, sum] = weigh(team, scores, 1, nullptr);
  return peak + std::log(double(sum));
}

Ranking top(std::span<const float> probs, int count, float floor) {
  return rank(probs, count, floor, [=](Leaders& leaders, size_t start) {
    if (const auto run = run_at(probs, start); any_above(run, float(leaders.bar())))
      for (size_t i = 0; i < run.size(); i++) leaders.offer(int(start + i), run[i]);
  });
}

Ranking race(std::span<const float> probs, uint64_t key, int count) {
  return rank(probs, count, 0, [=](Leaders& leaders, size_t start) {
    if (const auto run = run_at(probs, start); any_above(run, 0))
      for (size_t i = 0; i < run.size(); i++) {
        // E = -ln(1 - u) is at least u, which rules out nearly every id without a logarithm.
        const double u = uniform(key, start + i);
        if (run[i] > leaders.bar() * u) leaders.offer(int(start + i), run[i] / -logarithm(1 - u));
      }
  });
}

int draw(std::span<const float> probs, double uniform) {
  require(uniform >= 0 && uniform < 1, "the uniform number must be in [0, 1)");
  std::vector<double> ends{0};  // the running sum after each run
  for (size_t start = 0; start < probs.size(); start += kRun) {
    const auto run = run_at(probs, start);
    double parts[8] = {};
    size_t i = 0;
    for (; i + 8 <= run.size(); i += 8)
      for (int j = 0; j < 8; j++) parts[j] += run[i + j];
    for (; i < run.size(); i++) parts[0] += run[i];
    double sum = 0;
    for (double part : parts) sum += part;
    ends.push_back(ends.back() + sum);
  }
  require(ends.back() > 0 && std::isfinite(ends.back()), "the probabilities have no finite mass");
  const double goal = std::min(uniform * ends.back(), std::nextafter(ends.back(), 0.0));
  size_t index = 0;
  while (!(ends[index + 1] > goal)) index++;
  const auto run = run_at(probs, index * kRun);
  double sum = ends[index];
  size_t last = 0;
  for (size_t i = 0; i < run.size() && sum <= goal; i++)
    if (run[i] > 0) sum += run[i], last = i;
  return int(index * kRun + last);
}

}  // namespace forerun
