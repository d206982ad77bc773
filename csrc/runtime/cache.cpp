#include "runtime/cache.h"

#include <algorithm>
#include <cstring>

#include "runtime/dispatch.h"
#include "runtime/pool.h"
#include "runtime/require.h"

namespace forerun {

namespace {

// A convolution's state is its last inputs, the newest first.
void shift(const ConvolutionShape& layer, const float* from, float* to, const std::vector<float*>& records) {
  const size_t size = padded(layer.channels), count = records.size();
  for (size_t age = layer.taps - 1; age-- > 0;) {
    const float* input = age < count ? records[count - 1 - age] + layer.record_at : from + layer.state_at + (age - count) * size;
    memcpy(to + layer.state_at + age * size, input, size * sizeof(float));
  }
}

}  // namespace

Cache::Cache(const CacheShape& shape)
    : shape_(std::make_shared<CacheShape>(shape)),
      recycler_(std::make_shared<Recycler>(shape.record_floats * sizeof(float))),
      pages_{Pages(shape, kWhole), Pages(shape, kSliding)} {}

int Cache::earliest() const {
  if (shape_->record_floats) return length_;
  const int first = pages_[kSliding].first_slot();
  return first ? first + shape_->window - 1 : 0;
}

Cache Cache::fork(int length) const {
  require(length >= earliest() && length <= length_, "the cache cannot go back to that length");
  Cache copy(*this);
  copy.length_ = length, copy.pending_ = 0;
  copy.records_.clear();
  for (Pages& pages : copy.pages_) pages.drop_from(length);
  return copy;
}

Cache Cache::empty() const {
  Cache fresh(*shape_);
  fresh.recycler_ = recycler_;
  return fresh;
}

Cache Cache::extended(int length) const {
  require(length > length_ && length <= kMaxSize, "an extended cache must be longer");
  Cache longer = empty();
  Pages &whole = longer.pages_[kWhole], &sliding = longer.pages_[kSliding];
  const int shared = length_ / kPage * kPage, seen = std::max(0, length + 1 - shape_->window);
  whole = pages_[kWhole];
  whole.drop_from(shared), whole.claim(shared, length);
  sliding.drop_before(seen), sliding.claim(sliding.first_slot(), length);
  if (shape_->record_floats) longer.state_ = allocate(shape_->state_floats * sizeof(float));
  longer.length_ = length;
  return longer;
}

Cache Cache::cleared() const {
  Cache copy = fork(length_);
  for (Pages& pages : copy.pages_) pages.clear_from(length_);
  return copy;
}

void Cache::claim(int first, int count) {
  require(first >= 0 && first <= pending_ && count <= kMaxSize - length_, "the cache has no such slot");
  for (Pages& pages : pages_) pages.claim(length_ + first, length_ + count);
  if (shape_->record_floats) {
    if (!state_) state_ = allocate(shape_->state_floats * sizeof(float));
    while (records_.size() < size_t(count)) records_.push_back(recycler_->take());
  }
  pending_ = count;
}

void Cache::commit(const std::vector<int>& path, int threads) {
  for (int least = 0; int node : path) {
    require(node >= least && node < pending_, "a path must ascend within the pending tokens");
    least = node + 1;
  }
  const int count = int(path.size());
  int in_place = 0;
  while (in_place < count && path[in_place] == in_place) in_place++;
  for (Pages& pages : pages_) pages.claim(length_ + in_place, length_ + count);
  if (count && shape_->record_floats) replay(path, threads);
  for (Pages& pages : pages_)
    for (int i = in_place; i < count; i++) pages.move(length_ + path[i], length_ + i);
  length_ += count, pending_ = 0;
  records_.clear();
  // A page more than the window needs lets the cache go back a little.
  pages_[kSliding].drop_before(length_ + 1 - shape_->window - kPage);
}

std::vector<float*> Cache::records() const {
  std::vector<float*> records;
  for (const Memory& record : records_) records.push_back((float*)record.get());
  return records;
}

void Cache::replay(const std::vector<int>& path, int threads) {
  const Memory next = state_.use_count() > 1 ? allocate(shape_->state_floats * sizeof(float)) : state_;
  auto* to = (float*)next.get();
  std::vector<float*> kept;
  for (int node : path) kept.push_back((float*)records_[node].get());
  std::vector<std::pair<const DeltaShape*, int>> heads;
  for (const DeltaShape& layer : shape_->deltas)
    for (int head = 0; head < layer.heads; head++) heads.emplace_back(&layer, head);

  Team team(threads);
  team.for_each(int(shape_->convolutions.size()), [&](int i, int) { shift(shape_->convolutions[i], state(), to, kept); });
  team.for_each(int(heads.size()), [&](int i, int) {
    kernels().replay_delta(*heads[i].first, heads[i].second, kept.data(), int(kept.size()), state(), to);
  });
  state_ = next;
}

}  // namespace forerun
