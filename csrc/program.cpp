#include "program.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "dispatch.h"
#include "require.h"

namespace forerun {

void Batch::add(Pages& pages, int committed, const std::vector<int>& parents,
                const std::vector<int>& tokens, const std::vector<int>& logit_rows) {
  require(committed >= 0 && committed + parents.size() <= kMaxSize &&
              tokens_.size() + tokens.size() <= kMaxSize, "the cache has no such slot");
  require(!tokens.empty() && tokens.size() <= parents.size(), "every token needs a parent");
  const int pending = int(parents.size()), first = pending - int(tokens.size());
  for (int node = 0; node < pending; node++)
    require(parents[node] >= -1 && parents[node] < node, "a token's parent must come before it");
  for (int least = 0; int row : logit_rows) {
    require(row >= least && size_t(row) < tokens.size(), "logit rows must ascend within the segment");
    least = row + 1;
  }
  pages.claim(committed + first, committed + pending);

  Segment& segment = *segments_.emplace_back(
      new Segment{pages, {}, std::vector<std::vector<int>>(tokens.size()), int(tokens_.size()), int(tokens.size())});
  for (const Memory& page : pages.pages()) segment.table.push_back(page.get());
  int chain = 0;  // the pending tokens whose slot is their position
  while (chain < pending && parents[chain] == chain - 1) chain++;
  for (int node = first; node < pending; node++) {
    std::vector<int>& tail = segment.tails[node - first];
    int ancestor = node;
    for (; ancestor >= chain; ancestor = parents[ancestor]) tail.push_back(committed + ancestor);
    std::reverse(tail.begin(), tail.end());
    const int direct = committed + ancestor + 1;
    places_.push_back({segment.table.data(), direct + int(tail.size()) - 1, committed + node, direct, tail.data()});
  }
  tokens_.insert(tokens_.end(), tokens.begin(), tokens.end());
  for (int row : logit_rows) selected_.push_back(segment.first_row + row);
  slots_ = std::max(slots_, committed + pending);
}

namespace {

// Optional weights, padded as the kernels read them.
Program::Vector checked(Program::Vector values, int size) {
  require(values.empty() || values.size() == size_t(size), "a vector of weights has the wrong size");
  if (!values.empty()) values.resize(padded(size));
  return values;
}

const float* data_or_null(const Program::Vector& values) {
  return values.empty() ? nullptr : values.data();
}

}  // namespace

Program::Program(const CacheShape& cache, Vector rope_frequencies, float rope_scale, float eps)
    : cache_(cache), frequencies_(std::move(rope_frequencies)), rope_scale_(rope_scale), eps_(eps) {
  require(frequencies_.size() * 2 == size_t(cache.head_dim), "RoPE needs head_dim / 2 frequencies");
}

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

void Program::embed(Weights table, int out) {
  require(table && table->inputs() == width(out), "the embeddings do not fit their buffer");
  record([=](Pass& pass) {
    const std::vector<int>& tokens = pass.batch.tokens_;
    for (int token : tokens) require(token >= 0 && token < table->outputs(), "a token id is out of range");
    const Rows& rows = pass.write(out, int(tokens.size()));
    pass.team.for_each(rows.count, [&](int r, int) { kernels().unpack(table->packed(), tokens[r], rows[r]); });
  });
}

void Program::linear(Weights matrix, int in, int out, Epilogue epilogue, Vector norm, Vector bias) {
  const int outputs = epilogue == Epilogue::swiglu ? 2 * padded(width(out)) : width(out);
  require(matrix && matrix->inputs() == width(in) && matrix->outputs() == outputs,
          "the matrix does not fit its buffers");
  record([=, this, norm = checked(norm, width(in)), bias = checked(bias, outputs)](Pass& pass) {
    const Rows x = pass.buffers[in];
    require(epilogue != Epilogue::add || pass.buffers[out].count == x.count, "row counts differ");
    matrix->multiply(pass.team, x, {data_or_null(norm), eps_, data_or_null(bias), epilogue},
                     pass.write(out, x.count));
  });
}

void Program::attention(int qkv, int out, int layer, int heads, int window, Vector query_norm,
                        Vector key_norm) {
  const int size = cache_.head_dim;
  require(layer >= 0 && layer < cache_.layers && window >= 0, "no such layer or window");
  require(heads > 0 && heads <= 4096 && heads % cache_.kv_heads == 0, "heads must be a multiple of KV heads");
  require(width(out) == heads * size && width(qkv) == padded(heads * size) + 2 * padded(cache_.kv_heads * size),
          "the heads do not fit their buffers");
  record([=, this, query_norm = checked(query_norm, size), key_norm = checked(key_norm, size)](Pass& pass) {
    const Rows in = pass.buffers[qkv];
    require(size_t(in.count) == pass.batch.tokens_.size(), "attention needs every row");
    const Rows& mixed = pass.write(out, in.count);
    attend(pass, {heads, cache_.kv_heads, size, window, cache_.dtype, layer * cache_.layer_bytes(),
                  cache_.key_bytes(), cache_.head_bytes(), data_or_null(query_norm),
                  data_or_null(key_norm), eps_, pass.batch.places_.data(), pass.rotations.data(),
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
  const size_t scratch = staged_floats(kMaxQueries, kChunk + ceil_div(pass.batch.slots_, 2048) * 2048);
  for (int w = 0; w < pass.team.workers(); w++) pass.team.scratch(w).floats(scratch);

  // With one task to a head, no other reads the keys that it writes, and both steps are one loop.
  const bool fused = per_head == 1;
  auto remember = [&](int head, int) {
    for (int row = 0; row < rows; row++) k.remember(a, head, row);
  };
  if (!fused) pass.team.for_each(a.kv_heads, remember);
  pass.team.for_each(a.kv_heads * per_head, [&](int task, int worker) {
    if (fused) remember(task, worker);
    const auto [first, count] = spans[task % per_head];
    k.attend(a, task / per_head, first, count, pass.team.scratch(worker).floats(0));
  });
}

void Program::normalize(int in, int out, Vector weight) {
  require(width(in) == width(out) && !weight.empty(), "the norm does not fit its buffers");
  record([=, this, weight = checked(weight, width(in))](Pass& pass) {
    const Rows x = pass.buffers[in], y = pass.write(out, x.count);
    for (int r = 0; r < x.count; r++) kernels().normalize(x[r], weight.data(), x.width, eps_, y[r]);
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

// The angle is rounded to f32 as in transformers. Its cosine and sine are taken in double, so that
// the last bit of the system's library is lost in rounding them.
Program::Vector Program::rotations(const Batch& batch) const {
  const size_t half = frequencies_.size();
  Vector table(batch.places_.size() * 2 * half);
  for (size_t row = 0; row < batch.places_.size(); row++)
    for (size_t i = 0; i < half; i++) {
      const double angle = float(batch.places_[row].position) * frequencies_[i];
      table[2 * row * half + i] = float(std::cos(angle)) * rope_scale_;
      table[(2 * row + 1) * half + i] = float(std::sin(angle)) * rope_scale_;
    }
  return table;
}

void Program::run(const Batch& batch, const std::vector<Result>& results, int threads) {
  for (const auto& segment : batch.segments_)
    require(segment->pages.shape() == cache_, "the cache belongs to another model");
  std::lock_guard lock(mutex_);
  Team team(threads);
  Pass pass{batch, team, {}, rotations(batch)};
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
