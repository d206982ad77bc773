#include "runtime/program.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "runtime/dispatch.h"
#include "runtime/require.h"

namespace forerun {

namespace {

// Optional weights, padded as the kernels read them.
void pad(Vector& values, int size) {
  require(values.empty() || values.size() == size_t(size), "a vector of weights has the wrong size");
  if (!values.empty()) values.resize(padded(size));
}

const float* data_or_null(const Vector& values) { return values.empty() ? nullptr : values.data(); }
NormView view(const Norm& norm) { return {data_or_null(norm.weight), norm.eps}; }

}  // namespace

int Program::buffer(int width) {
  require(width > 0 && width <= kMaxSize, "a buffer needs from 1 to 2^24 columns");
  std::lock_guard lock(mutex_);
  storage_.emplace_back();
  widths_.push_back(width);
  return int(widths_.size()) - 1;
}

int Program::width(int buffer) const {
  require(buffer >= 0 && size_t(buffer) < widths_.size(), "no such buffer");
  return widths_[buffer];
}

void Program::record(std::function<void(Pass&)> op) {
  std::lock_guard lock(mutex_);
  ops_.push_back(std::move(op));
}

Rows& Program::Pass::write(int buffer, int rows) {
  buffers[buffer].count = rows;
  return buffers[buffer];
}

void Program::embed(Weights table, int out, float scale) {
  require(table && table->inputs() == width(out), "the embeddings do not fit their buffer");
  record([=](Pass& pass) {
    const std::vector<int>& tokens = pass.batch.tokens_;
    for (int token : tokens) require(token >= 0 && token < table->outputs(), "a token id is out of range");
    const Rows& rows = pass.write(out, int(tokens.size()));
    pass.team.for_each(rows.count, [&](int r, int) { kernels().unpack(table->packed(), tokens[r], scale, rows[r]); });
  });
}

void Program::linear(Weights matrix, int in, int out, LinearOptions o) {
  require(matrix && matrix->inputs() == width(in), "the matrix does not fit its input");
  const int outputs = matrix->outputs(), room = width(out) - std::clamp(o.first_column, 0, kMaxSize);
  // A matrix writes whole panels, so one that ends before the buffer does must end with a panel.
  const bool fits = is_gated(o.finish.epilogue) ? o.first_column == 0 && outputs == 2 * padded(room)
                                                : outputs == room || (outputs < room && outputs % kPanel == 0);
  require(fits && o.first_column >= 0 && o.first_column % kPanel == 0, "the matrix does not fit its output");
  pad(o.norm.weight, width(in)), pad(o.bias, outputs);
  record([=](Pass& pass) {
    const Rows x = pass.buffers[in];
    require(!reads_output(o.finish.epilogue) || pass.buffers[out].count == x.count, "row counts differ");
    matrix->multiply(pass.team, x, {view(o.norm), data_or_null(o.bias), o.finish, o.first_column},
                     pass.write(out, x.count));
  });
}

void Program::attention(int qkv, int out, AttentionOptions o) {
  require(o.layer >= 0 && size_t(o.layer) < cache_.layers.size() && o.window >= 0, "no such layer or window");
  const LayerShape shape = cache_.layers[o.layer];
  const int size = shape.head_dim;
  require(o.heads > 0 && o.heads % shape.kv_heads == 0, "heads must be a multiple of KV heads");
  require(width(out) == int64_t(o.heads) * size &&
              width(qkv) == padded(o.heads * size) + 2 * padded(shape.kv_heads * size),
          "the heads do not fit their buffers");
  require(o.rope.frequencies.size() * 2 <= size_t(size) && o.rope.growth_period > 0, "RoPE does not fit the heads");
  pad(o.query_norm.weight, size), pad(o.key_norm.weight, size);
  record([=, this, rope = rope_index(o.rope)](Pass& pass) {
    const Rows in = pass.buffers[qkv];
    require(size_t(in.count) == pass.batch.tokens_.size(), "attention needs every row");
    const Rows& mixed = pass.write(out, in.count);
    attend(pass, {o.heads, shape.kv_heads, size, o.window, o.scale, o.softcap, cache_.dtype, shape.offset,
                  shape.key_bytes, shape.head_bytes, view(o.query_norm), view(o.key_norm),
                  pass.batch.places_.data(), int(o.rope.frequencies.size()), pass.rotations[rope].data(),
                  in.data, in.stride(), mixed.data, mixed.stride()});
  });
}

void Program::attend(Pass& pass, const Attention& a) const {
  const Kernels& k = kernels();
  const int group = a.heads / a.kv_heads, rows = int(pass.batch.tokens_.size());
  require(int64_t(rows) * a.heads <= INT32_MAX, "the pass has too many rows");
  std::vector<std::pair<int, int>> spans;  // first query, count
  for (const auto& segment : pass.batch.segments_)
    for (int q = 0, count = segment->rows * group; q < count; q += kMaxQueries)
      spans.emplace_back(segment->first_row * group + q, std::min(kMaxQueries, count - q));
  const int per_head = int(spans.size());
  // Rounded up, so that a growing reply seldom needs new memory.
  const size_t scratch = attention_floats(a.head_dim, ceil_div(pass.batch.slots_, 2048) * 2048);
  for (int w = 0; w < pass.team.workers(); w++) pass.team.scratch(w).floats(scratch);

  // With one task to a head, no other reads the keys that it writes, and both steps are one loop.
  const bool fused = per_head == 1;
  auto remember = [&](int head, int worker) {
    for (int row = 0; row < rows; row++) k.remember(a, head, row, pass.team.scratch(worker).floats(0));
  };
  if (!fused) pass.team.for_each(a.kv_heads, remember);
  pass.team.for_each(a.kv_heads * per_head, [&](int task, int worker) {
    if (fused) remember(task, worker);
    const auto [first, count] = spans[task % per_head];
    k.attend(a, task / per_head, first, count, pass.team.scratch(worker).floats(0));
  });
}

void Program::normalize(int in, int out, Norm norm) {
  require(width(in) == width(out) && !norm.weight.empty(), "the norm does not fit its buffers");
  pad(norm.weight, width(in));
  record([=](Pass& pass) {
    const Rows x = pass.buffers[in], y = pass.write(out, x.count);
    for (int r = 0; r < x.count; r++) kernels().normalize(x[r], norm.weight.data(), x.width, norm.eps, y[r]);
  });
}

void Program::add_normalized(int in, int out, Norm norm) {
  require(width(in) == width(out) && !norm.weight.empty(), "the norm does not fit its buffers");
  pad(norm.weight, width(in));
  record([=](Pass& pass) {
    const Rows x = pass.buffers[in], y = pass.buffers[out];
    require(x.count == y.count, "row counts differ");
    for (int w = 0; w < pass.team.workers(); w++) pass.team.scratch(w).floats(x.stride());
    pass.team.for_each(x.count, [&](int r, int worker) {
      float *normalized = pass.team.scratch(worker).floats(0), *sum = y[r];
      kernels().normalize(x[r], norm.weight.data(), x.width, norm.eps, normalized);
      for (int i = 0; i < x.width; i++) sum[i] += normalized[i];
    });
  });
}

void Program::select(int buffer) {
  width(buffer);
  record([=](Pass& pass) {
    Rows& rows = pass.buffers[buffer];
    require(size_t(rows.count) == pass.batch.tokens_.size(), "rows can be selected only once");
    rows.count = 0;
    for (int row : pass.batch.selected_) memmove(rows[rows.count++], rows[row], rows.stride() * sizeof(float));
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
  Vector table(batch.places_.size() * (2 * pairs + 1));
  float* row = table.data();
  for (const Place& place : batch.places_) {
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

void Program::run(const Batch& batch, const std::vector<Result>& results, int threads) {
  for (const auto& segment : batch.segments_)
    require(segment->pages.shape() == cache_, "the cache belongs to another model");
  std::lock_guard lock(mutex_);
  Team team(threads);
  Pass pass{batch, team, {}, {}};
  for (const Rope& rope : ropes_) pass.rotations.push_back(rotations(rope, batch));
  // Rows that no op writes are never touched, and so take no memory.
  for (size_t b = 0; b < widths_.size(); b++)
    pass.buffers.push_back({storage_[b].floats(batch.tokens_.size() * padded(widths_[b])), 0, widths_[b]});
  for (const auto& op : ops_) op(pass);
  for (const Result& result : results) {
    require(size_t(width(result.buffer)) == result.width && size_t(pass.buffers[result.buffer].count) == result.rows,
            "a result does not fit its array");
    for (size_t r = 0; r < result.rows; r++)
      memcpy(result.data + r * result.width, pass.buffers[result.buffer][int(r)], result.width * sizeof(float));
  }
}

}  // namespace forerun
