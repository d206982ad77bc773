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

}  // namespace
}  // namespace forerun
