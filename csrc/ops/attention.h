// Attention over a paged cache. Keys and values are read once for all queries of a task, and every
// sum runs in the order of positions, so a token in a tree gets the bits that it gets in a chain.
// Sections start at fixed positions, so it makes no difference which threads weigh them.
#pragma once

namespace forerun {
namespace {

// A softmax that is built up section by section (Milakov and Gimelshein 2018).
struct Mixture {
  float* values;
  int head_dim;

  float& peak() const { return values[padded(head_dim)]; }
  float& total() const { return values[padded(head_dim) + 1]; }

  void clear(float first_peak) const {
    for (int i = 0; i < padded(head_dim); i += kLanes) store(values + i, F{});
    peak() = first_peak, total() = 1;
  }
  void add(Mixture other) const {
    const float higher = greater(peak(), other.peak());
    const F factors = exp(F{peak(), other.peak()} - higher), own = splat(factors[0]), theirs = splat(factors[1]);
    for (int i = 0; i < padded(head_dim); i += kLanes)
      store(values + i, fma(load<F>(other.values + i), theirs, load<F>(values + i) * own));
    peak() = higher, total() = total() * own[0] + other.total() * theirs[0];
  }
};

FORERUN_INLINE void multiply_by(const float* x, int size, float factor, float* out) {
  for (int i = 0; i < size; i++) out[i] = x[i] * factor;
}

FORERUN_INLINE void start_head(const Attention& a, int head, Mixture sum) { sum.clear(a.sinks ? a.sinks[head] : -kInfinity); }
FORERUN_INLINE void finish_head(const Attention& a, int row, int head, Mixture sum) {
  multiply_by(sum.values, a.head_dim, 1.f / sum.total(), a.out + row * a.out_stride + head * a.head_dim);
}

FORERUN_INLINE Mixture kept_mixture(const Attention& a, int row, int head, int section) {
  const size_t index = (size_t(row) * a.heads + head) * a.sections + section - window_start(a, a.places[row]) / kSection;
  return {a.mixtures + index * mixture_floats(a.head_dim), a.head_dim};
}

template <Dtype dtype>
class AttentionTask {
 public:
  AttentionTask(const Attention& a, int kv_head, int first, int count, float* scratch)
      : a_(a), kv_head_(kv_head), count_(count), tiling_(count), queries_(scratch),
        mixtures_(scratch + staged_floats(kMaxQueries, a.head_dim)),
        scores_(mixtures_ + 2 * kMaxQueries * mixture_floats(a.head_dim)) {
    const int group = a.heads / a.kv_heads;
    for (int q = 0; q < count; q++) {
      rows_[q] = (first + q) / group, heads_[q] = kv_head * group + (first + q) % group;
      begin_ = lesser(begin_, start(q) / kPage * kPage);
      shared_ = lesser(shared_, place(q).direct);
      end_ = greater(end_, place(q).last + 1);
    }
    pages_ = a.places[first / group].pages[a.kind];
  }

  void run(int piece) {
    const bool whole = a_.pieces == 1;
    for (int q = 0; q < count_; q++) stage_query(q), start_head(a_, heads_[q], sum(q));
    const int64_t first = begin_ / kSection, sections = ceil_div(end_, kSection) - first;
    for (int section = first + sections * piece / a_.pieces; section < first + sections * (piece + 1) / a_.pieces; section++) {
      base_ = section * kSection, from_ = greater(begin_, base_), to_ = lesser(end_, base_ + kSection);
      score_slots();
      for (int q = 0; q < count_; q++) weigh(q);
      add_shared_values();
      for (int q = 0; q < count_; q++) {
        if (!sees_section(q)) continue;
        add_own_values(q);
        if (whole) sum(q).add(part(q));
        else memcpy(kept_mixture(a_, rows_[q], heads_[q], section).values, part(q).values, mixture_floats(a_.head_dim) * sizeof(float));
      }
    }
    for (int q = 0; whole && q < count_; q++) finish_head(a_, rows_[q], heads_[q], sum(q));
  }

 private:
  static constexpr size_t kSize = dtype == Dtype::f32 ? 4 : 2;

  const Place& place(int q) const { return a_.places[rows_[q]]; }
  int start(int q) const { return window_start(a_, place(q)); }
  int last(int q) const { return lesser(place(q).last, to_ - 1); }  // in this section
  bool sees_section(int q) const { return start(q) < to_ && place(q).last >= from_; }
  static int slot_of(const Place& p, int position) {
    return position < p.direct ? position : p.tail[position - p.direct];
  }
  const uint8_t* keys(int slot) const {
    return pages_[unsigned(slot) / kPage] + a_.layer_offset + kv_head_ * a_.head_bytes;
  }
  const uint8_t* values(int slot) const { return keys(slot) + a_.key_bytes; }
  // Scores are staged like activations, because they multiply the values.
  float* score(int q, int index) const { return scores_ + staged_at(q, index - base_); }
  float* query(int q, int dimension) const { return queries_ + staged_at(q, dimension); }
  size_t staged_at(int q, unsigned i) const { return (size_t(i / kChunk) * count_ + q) * kStride + i % kChunk; }
  Mixture part(int q) const { return {mixtures_ + q * mixture_floats(a_.head_dim), a_.head_dim}; }  // of this section
  Mixture sum(int q) const { return part(count_ + q); }

  void stage_query(int q) {
    const float* given = a_.qkv + rows_[q] * a_.qkv_stride + heads_[q] * a_.head_dim;
    const float scale = a_.scale * rotation(a_, rows_[q])[2 * a_.pairs];
    for (int k = 0; k < a_.head_dim; k += kChunk) multiply_by(given + k, lesser(kChunk, a_.head_dim - k), scale, query(q, k));
  }

  // In a tree, the slots of a section's positions may lie past its end.
  void score_slots() {
    int end = from_;
    for (int q = 0; q < count_; q++)
      if (sees_section(q)) end = greater(end, slot_of(place(q), last(q)) + 1);
    const size_t bytes = a_.head_dim * kPanel * kSize;
    for (int slot = from_; slot < end; slot += kPanel) {
      const uint8_t* next = slot / kPage < (end - 1) / kPage ? keys(slot + kPage) : values(from_);
      for (int k = 0; k < a_.head_dim; k += kChunk) {
        const int size = lesser(kChunk, a_.head_dim - k);
        const size_t offset = slot % kPage / kPanel * bytes + k * kPanel * kSize;
        tiling_.run({keys(slot) + offset, (const uint8_t*)query(0, k), size, score(0, slot),
                     kStride, k == 0, uintptr_t(next + offset), 0}, size * kPanel * kSize);
      }
    }
  }

  // Turns one query's scores by slot into weights by position.
  void weigh(int q) {
    part(q).clear(0);
    if (!sees_section(q)) return;
    const Place& p = place(q);
    const int from = greater(from_, start(q)), to = last(q) + 1, count = ceil_div(to - from_, kSumLanes) * kSumLanes;
    for (int i = greater(from, p.direct); i < to; i++) *score(q, i) = *score(q, slot_of(p, i));
    float* scores = score(q, from_);
    if (a_.softcap)
      for (int i = 0; i < count; i += kLanes) store(scores + i, softcap(load<F>(scores + i), a_.softcap));
    for (int i = 0; i < from - from_; i++) scores[i] = -kInfinity;
    for (int i = to - from_; i < count; i++) scores[i] = -kInfinity;
    part(q).peak() = highest(scores, count);
    part(q).total() = exponentials(scores, count, part(q).peak(), 1.f, scores);
  }

  // The positions that are in the same slots for all queries. Outside a window the weight is 0.
  void add_shared_values() {
    const int end = lesser(shared_, to_);
    for (int slot = from_; slot < end; slot += kPage) {
      const int count = lesser(kPage, end - slot);
      const uint8_t* next = slot + kPage < to_ ? values(slot + kPage) : to_ < end_ ? keys(to_) : keys(begin_) + a_.head_bytes;
      for (int i = 0; i < a_.head_dim; i += kPanel) {
        const size_t offset = i * kPage * kSize;
        tiling_.run({values(slot) + offset, (const uint8_t*)score(0, slot), count, part(0).values + i,
                     mixture_floats(a_.head_dim), false, uintptr_t(next + offset), 0}, count * kPanel * kSize);
      }
    }
  }

  void add_own_values(int q) {
    const Place& p = place(q);
    const int from = greater(greater(from_, shared_), start(q)), to = last(q) + 1;
    for (int i = 0; from < to && i < a_.head_dim; i += kPanel) {
      F sums[kPanel / kLanes];
      memcpy(sums, part(q).values + i, sizeof sums);
      for (int position = from; position < to; position++) {
        const unsigned slot = slot_of(p, position);
        const uint8_t* value = values(slot) + (i * kPage + slot % kPage * kPanel) * kSize;
        const F weight = splat(*score(q, position));
        FORERUN_EACH(v, kPanel / kLanes) sums[v] = fma(load_floats<dtype>(value + v * kLanes * kSize), weight, sums[v]);
      }
      memcpy(part(q).values + i, sums, sizeof sums);
    }
  }

  const Attention a_;
  const int kv_head_, count_;
  const Tiling<dtype> tiling_;
  float *const queries_, *const mixtures_, *const scores_;
  uint8_t* const* pages_;
  int rows_[kMaxQueries], heads_[kMaxQueries];
  int begin_ = INT32_MAX, shared_ = INT32_MAX, end_ = 0;  // positions, over all queries
  int base_ = 0, from_ = 0, to_ = 0;                      // the section's first, and those of it in use
};

void attend(const Attention& a, int kv_head, int first, int count, int piece, float* scratch) {
  if (a.cache_dtype == Dtype::f32) AttentionTask<Dtype::f32>(a, kv_head, first, count, scratch).run(piece);
  else AttentionTask<Dtype::f16>(a, kv_head, first, count, scratch).run(piece);
}

void merge(const Attention& a, int row, int head, float* scratch) {
  const Mixture sum{scratch, a.head_dim};
  start_head(a, head, sum);
  for (int section = window_start(a, a.places[row]) / kSection; section <= a.places[row].last / kSection; section++)
    sum.add(kept_mixture(a, row, head, section));
  finish_head(a, row, head, sum);
}

}  // namespace
}  // namespace forerun
