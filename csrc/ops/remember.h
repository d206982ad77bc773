// A token's queries, key and value: their norms, RoPE, and the write to the cache.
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

// Products in an i16 cache are summed exactly, in 32 bits. Queries and keys are scaled to this length,
// which bounds their dot product. A section's weights add up to what the values' peak leaves room for.
constexpr float kTopLevel = 32767, kTopValue = 4095, kAllWeights = 0x1p19f - kSection;
constexpr float kLeastLength = 1e-15f;  // its square is a normal number

// Rounds `count` floats, a whole number of vectors. The levels may overwrite them.
FORERUN_INLINE void to_levels(const float* x, int count, float factor, void* levels) {
  for (int i = 0; i < count; i += kLanes) store((int16_t*)levels + i, to_shorts(nearest_int(load<F>(x + i) * factor)));
}

// These turn a padded head into levels, in place, and return their scale. NaN ends up in the scale.
FORERUN_INLINE float quantize_by_length(float* head, int size) {
  const float length = greater(__builtin_sqrtf(sum_of_squares(head, size)), kLeastLength);
  to_levels(head, padded(size), kTopLevel / length, head);
  return length / kTopLevel;
}
FORERUN_INLINE float quantize_by_peak(float* head, int size) {
  F peaks = splat(kLeastLength), poison = {};
  for (int i = 0; i < padded(size); i += kLanes) peaks = greater(peaks, magnitude(load<F>(head + i))), poison += load<F>(head + i) * 0.f;
  float peak = greatest(peaks)[0];
  FORERUN_EACH(i, kLanes) peak += poison[i];
  to_levels(head, padded(size), kTopValue / peak, head);
  return peak / kTopValue;
}

template <int per_word>
void remember_as(const Attention& a, int kv_head, int row, float* scratch) {
  const int size = a.head_dim, group = a.heads / a.kv_heads;
  float* queries = a.qkv + row * a.qkv_stride;
  for (int g = 0; g < group; g++)
    rotate(a, row, queries + (kv_head * group + g) * size, a.query_norm, scratch);
  if (a.stores == Stores::nothing) return;

  const HeadLayout layout = a.cached;
  const int slot = a.places[row].slot;
  uint8_t* head = a.places[row].pages[a.kind][slot / kPage] + a.layer_offset + kv_head * layout.bytes;
  float* key = queries + padded(a.heads * size) + kv_head * size;
  pad(a.stores == Stores::keys ? key : key + padded(a.kv_heads * size), size, scratch);
  if (a.value_norm.weight) normalize(scratch, a.value_norm.weight, size, a.value_norm.eps, scratch);
  if (per_word == 2) store(head + value_scale_at(layout, slot), quantize_by_peak(scratch, size));
  constexpr int width = 4 / per_word;
  for (int i = 0; i < size; i += kPanel) {
    uint8_t* line = head + value_at<per_word>(layout, slot, i);
    FORERUN_EACH(word, kPanel) memcpy(line + word * 4, (uint8_t*)scratch + (i + word) * width, width);
  }

  rotate(a, row, key, a.key_norm, scratch);
  pad(key, size, scratch);
  if (per_word == 2) store(head + key_scale_at(layout, slot), quantize_by_length(scratch, size));
  for (int word = 0; word < layout.key_words; word++) memcpy(head + key_at(layout, slot, word), scratch + word, 4);
}

void remember(const Attention& a, int kv_head, int row, float* scratch) {
  (a.cached.dtype == CacheDtype::f32 ? remember_as<1> : remember_as<2>)(a, kv_head, row, scratch);
}

}  // namespace
}  // namespace forerun
