// Attention over a paged cache. Keys and values are read once for all queries of a task, and every
// sum runs in the order of positions, so a token in a tree gets the bits that it gets in a chain.
#pragma once

namespace forerun {
namespace {

FORERUN_INLINE const float* rotation(const Attention& a, int row) {
  return a.rotations + size_t(a.places[row].row) * (2 * a.pairs + 1);
}

// One head of a row, normalised if the model says so, and rotated.
FORERUN_INLINE void rotate(const Attention& a, int row, float* head, NormView norm, float* scratch) {
  normalize_head(head, a.head_dim, norm, scratch);
  const int pairs = a.pairs;
  const float *cos = rotation(a, row), *sin = cos + pairs;
  for (int i = 0; i < pairs; i++) {
    float low = head[i], high = head[pairs + i];
    head[i] = low * cos[i] - high * sin[i];
    head[pairs + i] = high * cos[i] + low * sin[i];
  }
}

// `count` floats, a whole number of vectors, as the cache stores them.
FORERUN_INLINE void narrow(const float* x, int count, float* out) { memcpy(out, x, count * 4); }
FORERUN_INLINE void narrow(const float* x, int count, uint16_t* out) {
  for (int i = 0; i < count; i += kLanes) store(out + i, saturate_f16(load<F>(x + i)));
}

template <class Stored>
void remember_as(const Attention& a, int kv_head, int row, float* scratch) {
  const int size = a.head_dim, group = a.heads / a.kv_heads;
  float* queries = a.qkv + row * a.qkv_stride;
  for (int g = 0; g < group; g++)
    rotate(a, row, queries + (kv_head * group + g) * size, a.query_norm, scratch);
  if (a.stores == Stores::nothing) return;

  const Place& place = a.places[row];
  const int slot = place.slot % kPage;
  uint8_t* head = place.pages[a.kind][place.slot / kPage] + a.layer_offset + kv_head * a.head_bytes;
  float* key = queries + padded(a.heads * size) + kv_head * size;
  pad(a.stores == Stores::keys ? key : key + padded(a.kv_heads * size), size, scratch);
  if (a.value_norm.weight) normalize(scratch, a.value_norm.weight, size, a.value_norm.eps, scratch);
  for (int i = 0; i < size; i += kPanel)
    narrow(scratch + i, kPanel, (Stored*)(head + a.key_bytes) + i * kPage + slot * kPanel);

  rotate(a, row, key, a.key_norm, scratch);
  Stored* rounded = (Stored*)(scratch + padded(size));
  narrow(pad(key, size, scratch), padded(size), rounded);
  Stored* keys = (Stored*)head + slot / kPanel * size * kPanel + slot % kPanel;
  for (int i = 0; i < size; i++) keys[i * kPanel] = rounded[i];
}

void remember(const Attention& a, int kv_head, int row, float* scratch) {
  if (a.cache_dtype == Dtype::f32) remember_as<float>(a, kv_head, row, scratch);
  else remember_as<uint16_t>(a, kv_head, row, scratch);
}

template <Dtype dtype>
class AttentionTask {
 public:
  AttentionTask(const Attention& a, int kv_head, int first, int count, float* scratch)
      : a_(a), kv_head_(kv_head), first_(first), count_(count), group_(a.heads / a.kv_heads),
        pages_(place(0).pages[a.kind]), tiling_(count), vectors_(scratch),
        scores_(scratch + staged_floats(kMaxQueries, a.head_dim)) {
    for (int q = 0; q < count; q++) {
      begin_ = lesser(begin_, start(q) / kPage * kPage);
      shared_ = lesser(shared_, place(q).direct);
      end_ = greater(end_, greater(place(q).slot, place(q).last) + 1);
    }
  }

  void run() {
    float totals[kMaxQueries];
    score_slots();
    for (int q = 0; q < count_; q++) totals[q] = weigh(q);
    add_shared_values();
    for (int q = 0; q < count_; q++) {
      add_own_values(q);
      float* out = a_.out + row(q) * a_.out_stride + head(q) * a_.head_dim;
      const float share = 1.f / totals[q];
      each_chunk([&](int k, int size) { multiply_by(vector(q, k), size, share, out + k); });
    }
  }

 private:
  static constexpr size_t kSize = dtype == Dtype::f32 ? 4 : 2;

  int row(int q) const { return (first_ + q) / group_; }
  int head(int q) const { return kv_head_ * group_ + (first_ + q) % group_; }
  const Place& place(int q) const { return a_.places[row(q)]; }
  int start(int q) const { return a_.window ? greater(0, place(q).position + 1 - a_.window) : 0; }
  static int slot_of(const Place& p, int position) {
    return position < p.direct ? position : p.tail[position - p.direct];
  }
  const uint8_t* keys(int slot) const {
    return pages_[unsigned(slot) / kPage] + a_.layer_offset + kv_head_ * a_.head_bytes;
  }
  const uint8_t* values(int slot) const { return keys(slot) + a_.key_bytes; }
  // Scores are staged like activations, because they multiply the values.
  float* score(int q, unsigned index) const { return scores_ + staged_at(q, index); }
  float* vector(int q, unsigned dimension) const { return vectors_ + staged_at(q, dimension); }
  size_t staged_at(int q, unsigned i) const { return (size_t(i / kChunk) * count_ + q) * kStride + i % kChunk; }

  template <class Body>
  FORERUN_INLINE void each_chunk(Body body) const {
    for (int k = 0; k < a_.head_dim; k += kChunk) body(k, lesser(kChunk, a_.head_dim - k));
  }
  static FORERUN_INLINE void multiply_by(const float* x, int size, float factor, float* out) {
    for (int i = 0; i < size; i++) out[i] = x[i] * factor;
  }

  void score_slots() {
    for (int q = 0; q < count_; q++) {
      const float* query = a_.qkv + row(q) * a_.qkv_stride + head(q) * a_.head_dim;
      const float scale = a_.scale * rotation(a_, row(q))[2 * a_.pairs];
      each_chunk([&](int k, int size) { multiply_by(query + k, size, scale, vector(q, k)); });
    }
    const size_t bytes = a_.head_dim * kPanel * kSize;
    for (int slot = begin_; slot < end_; slot += kPanel) {
      const uint8_t* next = slot / kPage < (end_ - 1) / kPage ? keys(slot + kPage) : values(begin_);
      each_chunk([&](int k, int size) {
        const size_t offset = slot % kPage / kPanel * bytes + k * kPanel * kSize;
        tiling_.run({keys(slot) + offset, (const uint8_t*)vector(0, k), size, score(0, slot),
                     kStride, k == 0, uintptr_t(next + offset), 0}, size * kPanel * kSize);
      });
    }
  }

  // Turns one query's scores by slot into weights by position, and returns their sum.
  float weigh(int q) {
    const Place& p = place(q);
    const int from = start(q), to = ceil_div(p.last + 1, kSumLanes) * kSumLanes;
    for (int i = greater(from, p.direct); i <= p.last; i++) *score(q, i) = *score(q, slot_of(p, i));
    if (a_.softcap)
      for (int i = begin_; i < to; i += kLanes) store(score(q, i), softcap(load<F>(score(q, i)), a_.softcap));
    for (int i = begin_; i < from; i++) *score(q, i) = -kInfinity;
    for (int i = p.last + 1; i < to; i++) *score(q, i) = -kInfinity;
    const F sink = splat(a_.sinks ? a_.sinks[head(q)] : -kInfinity);
    F peak = sink;
    for (int i = begin_; i < to; i += kLanes) peak = greater(peak, load<F>(score(q, i)));
    peak = greatest(peak);
    RowSum sum;
    for (int i = begin_; i < to; i += kSumLanes) exponentiate(score(q, i), peak, 1.f, sum);
    return sum.total() + exp(sink - peak)[0];
  }

  // The positions that are in the same slots for all queries. Outside a window the weight is 0.
  void add_shared_values() {
    for (int q = 0; q < count_; q++)
      for (int i = 0; i < padded(a_.head_dim); i += kLanes) store(vector(q, i), F{});
    for (int slot = begin_; slot < shared_; slot += kPage) {
      const int count = lesser(kPage, shared_ - slot);
      const uint8_t* next = slot + kPage < end_ ? values(slot + kPage) : keys(begin_) + a_.head_bytes;
      for (int i = 0; i < a_.head_dim; i += kPanel) {
        const size_t offset = i * kPage * kSize;
        tiling_.run({values(slot) + offset, (const uint8_t*)score(0, slot), count, vector(0, i),
                     kStride, false, uintptr_t(next + offset), 0}, count * kPanel * kSize);
      }
    }
  }

  void add_own_values(int q) {
    const Place& p = place(q);
    for (int position = greater(shared_, start(q)); position <= p.last; position++) {
      const int slot = slot_of(p, position);
      const uint8_t* value = values(slot) + slot % kPage * kPanel * kSize;
      const F weight = splat(*score(q, position));
      for (int i = 0; i < a_.head_dim; i += kPanel, value += kPage * kPanel * kSize)
        FORERUN_EACH(v, kPanel / kLanes) {
          float* sum = vector(q, i) + v * kLanes;
          store(sum, fma(load_floats<dtype>(value + v * kLanes * kSize), weight, load<F>(sum)));
        }
    }
  }

  const Attention a_;
  const int kv_head_, first_, count_, group_;
  uint8_t* const* const pages_;
  const Tiling<dtype> tiling_;
  float* const vectors_;  // staged: the queries, and later the weighted values
  float* const scores_;
  int begin_ = INT32_MAX, shared_ = INT32_MAX, end_ = 0;
};

void attend(const Attention& a, int kv_head, int first, int count, float* scratch) {
  if (a.cache_dtype == Dtype::f32) AttentionTask<Dtype::f32>(a, kv_head, first, count, scratch).run();
  else AttentionTask<Dtype::f16>(a, kv_head, first, count, scratch).run();
}

}  // namespace
}  // namespace forerun
