// The program's op for attention, and the tables of RoPE that it reads.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "runtime/dispatch.h"
#include "runtime/program.h"
#include "runtime/require.h"

namespace forerun {

constexpr int kMinQueries = 4;  // in a task: fewer take as long, since they wait for the keys
constexpr int kTasksEach = 4;   // for a thread: with this many, one more or less hardly matters
constexpr int kMaxSplitQueries = 1024;  // bounds the memory of their mixtures. More make tasks enough
constexpr int kRememberedRows = kPanel;  // in a task, since their keys share cache lines

namespace {

int most_sections(const Attention& a, const std::vector<Place>& places) {
  int most = 0;
  for (const Place& place : places) most = std::max(most, place.last / kSection - window_start(a, place) / kSection + 1);
  return most;
}

// Runs of at most `longest` queries that share a cache, as their first and their count.
std::vector<std::pair<int, int>> query_spans(const std::vector<int>& rows, int group, int longest) {
  std::vector<std::pair<int, int>> spans;
  for (int first = 0; int count : rows) {
    for (int q = 0; q < count * group; q += longest) spans.emplace_back(first + q, std::min(longest, count * group - q));
    first += count * group;
  }
  return spans;
}

}  // namespace

void Program::attention(int qkv, int out, AttentionOptions o) {
  require(o.layer >= 0 && size_t(o.layer) < cache_.attention.size(), "no such layer");
  const KeysAndValues shape = cache_.attention[o.layer];
  const int size = shape.head_dim;
  require(o.heads >= 0 && o.heads % shape.kv_heads == 0, "heads must be a multiple of KV heads");
  require(o.heads == 0 || width(out) == int64_t(o.heads) * size, "the heads do not fit their buffer");
  const int keys = padded(shape.kv_heads * size);
  require(padded(width(qkv)) == padded(o.heads * size) + int(o.stores) * keys, "the projections do not fit their buffer");
  require(o.rope.frequencies.size() * 2 <= size_t(size) && o.rope.growth_period > 0, "RoPE does not fit the heads");
  pad(o.query_norm.weight, size), pad(o.key_norm.weight, size), pad(o.value_norm.weight, size), pad(o.sinks, o.heads);
  record([=, rope = rope_index(o.rope)](Pass& pass) {
    const Rows in = o.stores == Stores::nothing ? pass.buffers[qkv] : pass.whole(qkv);
    const Batch::Selection& causal = size_t(in.count) == pass.batch.tokens_.size() ? pass.batch.all_ : pass.batch.with_logits_;
    Batch::Selection other;
    const Batch::Selection& rows = o.sight == Sight::causal ? causal : other = pass.batch.seeing(o.sight, causal);
    require(size_t(in.count) == rows.places.size(), "row counts differ");
    const Rows mixed = o.heads ? pass.write(out, in.count) : Rows{};
    attend(pass, {o.heads, shape.kv_heads, size, shape.window, o.scale, o.softcap, o.stores, shape.head, shape.kind(),
                  shape.offset, o.query_norm.view(), o.key_norm.view(),
                  o.value_norm.view(), data_or_null(o.sinks), rows.places.data(), int(o.rope.frequencies.size()),
                  pass.rotations[rope].data(), in.data, in.stride(), mixed.data, mixed.stride()}, rows);
  });
}

void Program::attend(Pass& pass, Attention a, const Batch::Selection& selection) {
  const Kernels& k = kernels();
  Team& team = pass.team;
  const int rows = int(selection.places.size()), threads = team.threads();
  require(int64_t(rows) * a.heads <= INT32_MAX, "the pass has too many rows");
  // With too few tasks for the threads, positions are split first. Splitting queries reads keys again.
  const int queries = rows * a.heads;
  a.sections = most_sections(a, selection.places);
  const int most_pieces = queries <= kMaxSplitQueries ? std::clamp(a.sections, 1, threads) : 1;
  const int longest = std::clamp(queries * most_pieces / threads, kMinQueries, kMaxQueries);
  const auto spans = query_spans(selection.counts, a.heads / a.kv_heads, longest);
  const int per_head = int(spans.size()), tasks = a.kv_heads * per_head;
  if (tasks && tasks < kTasksEach * threads) a.pieces = std::min(most_pieces, threads / std::gcd(tasks, threads));
  if (a.pieces > 1) a.mixtures = team.staging().floats(size_t(queries) * a.sections * mixture_floats(a.head_dim));
  // Rounded up, so that a growing reply seldom needs new memory.
  pass.reserve_scratch(attention_floats(a.head_dim, ceil_div(pass.batch.slots_, 2048) * 2048));

  auto remember = [&](int head, int begin, int end, int worker) {
    for (int row = begin; row < std::min(rows, end); row++) k.remember(a, head, row, pass.scratch(worker));
  };
  // With one task to a head, no other reads the keys that it writes, and both steps are one loop.
  const bool fused = per_head * a.pieces == 1;
  const int runs = fused ? 0 : ceil_div(rows, kRememberedRows);
  team.for_each(a.kv_heads * runs, [&](int task, int worker) {
    remember(task / runs, task % runs * kRememberedRows, (task % runs + 1) * kRememberedRows, worker);
  });
  team.for_each(tasks * a.pieces, [&](int task, int worker) {
    if (fused) remember(task, 0, rows, worker);
    const auto [first, count] = spans[task / a.pieces % per_head];
    k.attend(a, task / a.pieces / per_head, first, count, task % a.pieces, pass.scratch(worker));
  });
  if (a.pieces > 1) team.for_each(queries, [&](int q, int worker) { k.merge(a, q / a.heads, q % a.heads, pass.scratch(worker)); });
}

size_t Program::rope_index(const Rope& rope) {
  std::lock_guard lock(mutex_);
  const size_t index = std::find(ropes_.begin(), ropes_.end(), rope) - ropes_.begin();
  if (index == ropes_.size()) ropes_.push_back(rope);
  return index;
}

// The angle is rounded to f32 as in transformers. Cosine, sine and logarithm are taken in double,
// so that the last bit of the system's library is lost in rounding them.
Vector Program::rotations(const Rope& rope, const Batch& batch, Team& team) {
  const size_t pairs = rope.frequencies.size();
  const std::vector<Place>& places = batch.all_.places;
  Vector table(places.size() * (2 * pairs + 1));
  team.for_each(int(places.size()), [&](int r, int) {
    float* row = table.data() + r * (2 * pairs + 1);
    for (size_t i = 0; i < pairs; i++) {
      const double angle = float(places[r].position) * rope.frequencies[i];
      row[i] = float(std::cos(angle)) * rope.scale;
      row[pairs + i] = float(std::sin(angle)) * rope.scale;
    }
    row[2 * pairs] = 1 + rope.query_growth * float(std::log(1.0 + places[r].position / rope.growth_period));
  });
  return table;
}

}  // namespace forerun
