// The program's op for attention, and the tables of RoPE that it reads.
#include <algorithm>
#include <cmath>

#include "runtime/dispatch.h"
#include "runtime/program.h"
#include "runtime/require.h"

namespace forerun {

constexpr int kMinQueries = 4;  // in a task: fewer take as long, since they wait for the keys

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
  record([=, this, rope = rope_index(o.rope)](Pass& pass) {
    const Rows in = o.stores == Stores::nothing ? pass.buffers[qkv] : pass.whole(qkv);
    const Batch::Selection& causal = size_t(in.count) == pass.batch.tokens_.size() ? pass.batch.all_ : pass.batch.with_logits_;
    Batch::Selection other;
    const Batch::Selection& rows = o.sight == Sight::causal ? causal : other = pass.batch.seeing(o.sight, causal);
    require(size_t(in.count) == rows.places.size(), "row counts differ");
    const Rows mixed = o.heads ? pass.write(out, in.count) : Rows{};
    attend(pass, {o.heads, shape.kv_heads, size, shape.window, o.scale, o.softcap, o.stores, cache_.dtype, shape.kind(),
                  shape.offset, shape.key_bytes, shape.head_bytes, o.query_norm.view(), o.key_norm.view(),
                  o.value_norm.view(), data_or_null(o.sinks), rows.places.data(), int(o.rope.frequencies.size()),
                  pass.rotations[rope].data(), in.data, in.stride(), mixed.data, mixed.stride()}, rows);
  });
}

void Program::attend(Pass& pass, const Attention& a, const Batch::Selection& selection) {
  const Kernels& k = kernels();
  const int group = a.heads / a.kv_heads, rows = int(selection.places.size());
  require(int64_t(rows) * a.heads <= INT32_MAX, "the pass has too many rows");
  // With fewer KV heads than threads, the queries of one are split, though each task then reads its keys.
  const int longest = std::clamp(rows * a.heads / pass.team.threads(), kMinQueries, kMaxQueries);
  std::vector<std::pair<int, int>> spans;  // first query, count
  for (int first = 0; int count : selection.counts) {
    for (int q = 0; q < count * group; q += longest) spans.emplace_back(first + q, std::min(longest, count * group - q));
    first += count * group;
  }
  const int per_head = int(spans.size());
  // Rounded up, so that a growing reply seldom needs new memory.
  pass.reserve_scratch(attention_floats(a.head_dim, ceil_div(pass.batch.slots_, 2048) * 2048));

  // With one task to a head, no other reads the keys that it writes, and both steps are one loop.
  const bool fused = per_head == 1;
  auto remember = [&](int head, int worker) {
    for (int row = 0; row < rows; row++) k.remember(a, head, row, pass.scratch(worker));
  };
  if (!fused) pass.team.for_each(a.kv_heads, remember);
  pass.team.for_each(a.kv_heads * per_head, [&](int task, int worker) {
    if (fused) remember(task, worker);
    const auto [first, count] = spans[task % per_head];
    k.attend(a, task / per_head, first, count, pass.scratch(worker));
  });
}

size_t Program::rope_index(const Rope& rope) {
  std::lock_guard lock(mutex_);
  const size_t index = std::find(ropes_.begin(), ropes_.end(), rope) - ropes_.begin();
  if (index == ropes_.size()) ropes_.push_back(rope);
  return index;
}

// The angle is rounded to f32 as in transformers. Cosine, sine and logarithm are taken in double,
// so that the last bit of the system's library is lost in rounding them.
Vector Program::rotations(const Rope& rope, const Batch& batch) {
  const size_t pairs = rope.frequencies.size();
  Vector table(batch.all_.places.size() * (2 * pairs + 1));
  float* row = table.data();
  for (const Place& place : batch.all_.places) {
    for (size_t i = 0; i < pairs; i++) {
      const double angle = float(place.position) * rope.frequencies[i];
      row[i] = float(std::cos(angle)) * rope.scale;
      row[pairs + i] = float(std::sin(angle)) * rope.scale;
    }
    row[2 * pairs] = 1 + rope.query_growth * float(std::log(1.0 + place.position / rope.growth_period));
    row += 2 * pairs + 1;
  }
  return table;
}

}  // namespace forerun
