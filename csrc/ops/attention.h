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

// Its tiles see 32-bit words: floats, or in an i16 cache, pairs of levels.
template <int per_word>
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
    shared_ -= shared_ % per_word;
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
  static constexpr bool kLevels = per_word == 2;

  const Place& place(int q) const { return a_.places[rows_[q]]; }
  int start(int q) const { return window_start(a_, place(q)); }
  int last(int q) const { return lesser(place(q).last, to_ - 1); }  // in this section
  bool sees_section(int q) const { return start(q) < to_ && place(q).last >= from_; }
  static int slot_of(const Place& p, int position) {
    return position < p.direct ? position : p.tail[position - p.direct];
  }
  const uint8_t* head(int slot) const { return pages_[unsigned(slot) / kPage] + a_.layer_offset + kv_head_ * a_.cached.bytes; }
  const uint8_t* values(int slot, int dimension = 0) const { return head(slot) + value_at<per_word>(a_.cached, slot, dimension); }
  // Scores are staged like activations, because they multiply the values.
  float* score(int q, int index) const { return scores_ + staged_at(q, index - base_); }
  float* query(int q, int word) const { return queries_ + staged_at(q, word); }
  size_t staged_at(int q, unsigned i) const { return (size_t(i / kChunk) * count_ + q) * kStride + i % kChunk; }
  Mixture part(int q) const { return {mixtures_ + q * mixture_floats(a_.head_dim), a_.head_dim}; }  // of this section
  Mixture sum(int q) const { return part(count_ + q); }

  void stage_query(int q) {
    const float* given = a_.qkv + rows_[q] * a_.qkv_stride + heads_[q] * a_.head_dim;
    float* scaled = pad(given, a_.head_dim, part(q).values);
    multiply_by(scaled, a_.head_dim, a_.scale * rotation(a_, rows_[q])[2 * a_.pairs], scaled);
    if (kLevels) query_scales_[q] = quantize_by_length(scaled, a_.head_dim);
    for (int k = 0, words = a_.cached.key_words; k < words; k += kChunk) memcpy(query(q, k), scaled + k, lesser(kChunk, words - k) * 4);
  }

  // In a tree, the slots of a section's positions may lie past its end.
  void score_slots() {
    int end = from_;
    for (int q = 0; q < count_; q++)
      if (sees_section(q)) end = greater(end, slot_of(place(q), last(q)) + 1);
    const int words = a_.cached.key_words;
    for (int slot = from_; slot < end; slot += kPanel) {
      const uint8_t* next = slot / kPage < (end - 1) / kPage ? head(slot + kPage) : values(from_);
      if (kLevels) FORERUN_EACH(line, kPanel / 16) {
        __builtin_prefetch(head(slot) + key_scale_at(a_.cached, slot + 16 * line));
        __builtin_prefetch(head(slot) + value_scale_at(a_.cached, slot + 16 * line));
      }
      for (int k = 0; k < words; k += kChunk) {
        const int size = lesser(kChunk, words - k);
        const size_t offset = key_at(a_.cached, slot, k);
        tiling_.run({head(slot) + offset, (const uint8_t*)query(0, k), size, score(0, slot),
                     kStride, k == 0, uintptr_t(next + offset), 0}, size * kLine);
      }
      if (kLevels) scale_scores(slot);
    }
  }

  // From integers to floats, for a panel of slots.
  void scale_scores(int slot) {
    F scales[kPanel / kLanes];
    memcpy(scales, head(slot) + key_scale_at(a_.cached, slot), sizeof scales);
    float* scores = score(0, slot);
    for (int q = 0, count = count_; q < count; q++, scores += kStride) {
      const float own = query_scales_[q];
      FORERUN_EACH(v, kPanel / kLanes) store(scores + v * kLanes, to_floats(load<I>(scores + v * kLanes)) * scales[v] * own);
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
    if (kLevels) quantize_weights(q, from, to, count);
  }

  // A weight takes on its value's scale, and becomes a level. What a query does not see may be stale, even NaN.
  void quantize_weights(int q, int from, int to, int count) {
    const Place& p = place(q);
    float* const weights = score(q, from_);
    const int first = from - from_, direct = lesser(p.direct, to) - from_;
    for (int i = greater(from, p.direct); i < to; i++)
      weights[i - from_] *= load<float>(head(slot_of(p, i)) + value_scale_at(a_.cached, slot_of(p, i)));
    RowSum sum;
    F peaks = {};
    for (int page = 0; page < count; page += kPage) {
      const float* scales = (const float*)(head(from_ + page) + value_scale_at(a_.cached, 0)) - page;
      const bool all_direct = first <= page && page + kPage <= direct;
      for (int i = page; i < lesser(count, page + kPage); i += kSumLanes)
        FORERUN_EACH(v, RowSum::kVectors) {
          const I index = lane_numbers() + (i + v * kLanes);
          F scale = load<F>(scales + i + v * kLanes);
          if (!all_direct) scale = ((index >= first) & (index < direct)) ? scale : splat(1.f);
          const F weight = load<F>(weights + i + v * kLanes) * scale;
          sum.parts[v] += weight, peaks = greater(peaks, weight);
          store(weights + i + v * kLanes, weight);
        }
    }
    weight_scales_[q] = greater(sum.total() / kAllWeights, greatest(peaks)[0] / kTopLevel);
    to_levels(weights, count, 1.f / weight_scales_[q], weights);
  }

  // The positions that are in the same slots for all queries. Outside a window the weight is 0.
  void add_shared_values() {
    const int end = lesser(shared_, to_);
    for (int slot = from_; slot < end; slot += kPage) {
      const int words = lesser(kPage, end - slot) / per_word;
      const uint8_t* next = slot + kPage < to_ ? values(slot + kPage) : to_ < end_ ? head(to_) : head(begin_) + a_.cached.bytes;
      for (int i = 0; i < a_.head_dim; i += kPanel)
        tiling_.run({values(slot, i), (const uint8_t*)(score(0, from_) + (slot - from_) / per_word), words, part(0).values + i,
                     mixture_floats(a_.head_dim), false, uintptr_t(next + (values(slot, i) - values(slot))), 0}, words * kLine);
    }
  }

  // The rest, which finishes a query's part.
  void add_own_values(int q) {
    const Place& p = place(q);
    const int from = greater(greater(from_, shared_), start(q)), to = last(q) + 1;
    const float* const weights = score(q, from_);
    float* const out = part(q).values;
    for (int i = 0; i < a_.head_dim; i += kPanel) {
      std::conditional_t<kLevels, I, F> sums[kPanel / kLanes];
      memcpy(sums, out + i, sizeof sums);
      for (int position = from; position < to; position++) {
        const unsigned slot = slot_of(p, position);
        const uint8_t* line = values(slot - slot % per_word, i);
        FORERUN_EACH(v, kPanel / kLanes) {
          if constexpr (kLevels) {
            const uint32_t weight = load<uint16_t>((const uint16_t*)weights + (position - from_));
            sums[v] = dot_shorts(sums[v], load<I>(line + v * sizeof(I)), splat(int32_t(weight << slot % 2 * 16)));
          } else {
            sums[v] = fma(load<F>(line + v * sizeof(F)), splat(weights[position - from_]), sums[v]);
          }
        }
      }
      FORERUN_EACH(v, kPanel / kLanes) {
        if constexpr (kLevels) store(out + i + v * kLanes, to_floats(sums[v]) * weight_scales_[q]);
        else store(out + i + v * kLanes, sums[v]);
      }
    }
  }

  const Attention a_;
  const int kv_head_, count_;
  const Tiling<Dtype::f32, kLevels> tiling_;
  float *const queries_, *const mixtures_, *const scores_;
  uint8_t* const* pages_;
  int rows_[kMaxQueries], heads_[kMaxQueries];
  float query_scales_[kMaxQueries], weight_scales_[kMaxQueries];
  int begin_ = INT32_MAX, shared_ = INT32_MAX, end_ = 0;  // positions, over all queries
  int base_ = 0, from_ = 0, to_ = 0;                      // the section's first, and those of it in use
};

void attend(const Attention& a, int kv_head, int first, int count, int piece, float* scratch) {
  if (a.cached.dtype == CacheDtype::f32) AttentionTask<1>(a, kv_head, first, count, scratch).run(piece);
  else AttentionTask<2>(a, kv_head, first, count, scratch).run(piece);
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
