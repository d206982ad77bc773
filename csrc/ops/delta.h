// The gated delta rule (Yang et al. 2024). Each head has a state S, of keys by values:
//
//   u = strength (v - decay S'k)      S = decay S + k u'      out = S'q
//
// The columns of S never meet, so a whole tree is walked for one panel of them, which stays in L1.
// A token's record is k, u and its decay. The same step applies it in a pass and in a commit.
#pragma once

namespace forerun {
namespace {

constexpr int kPanelVectors = kPanel / kLanes;

// One head, and one panel of its values.
class DeltaPanel {
 public:
  DeltaPanel(const DeltaShape& shape, int head, int column)
      : key_head(shape.tiled ? head % shape.key_heads : head / (shape.heads / shape.key_heads)),
        state_at(shape.state_at + (size_t(head) * padded(shape.value_dim) + column) * shape.key_dim),
        key_dim_(shape.key_dim), key_at_(shape.keys_at + key_head * padded(shape.key_dim)),
        update_at_(shape.updates_at + head * padded(shape.value_dim) + column), decay_at_(shape.decays_at + head) {}

  // Writes the token's u to its record, and its output. That is decay S'q + u (k . q) in terms of
  // the state before it, so a token without children only reads.
  FORERUN_INLINE void score(const float* state, float* record, const float* query, const float* value,
                            float strength, float* out) const {
    F recalled[kPanelVectors] = {}, read[kPanelVectors] = {}, overlap = {};
    for (int i = 0; i < key_dim_; i++, state += kPanel) {
      prefetch_ahead(state);
      const F k = splat(record[key_at_ + i]), q = splat(query[i]);
      overlap = fma(k, q, overlap);
      FORERUN_EACH(v, kPanelVectors) {
        const F s = load<F>(state + v * kLanes);
        recalled[v] = fma(s, k, recalled[v]), read[v] = fma(s, q, read[v]);
      }
    }
    const float decay = record[decay_at_];
    FORERUN_EACH(v, kPanelVectors) {
      const F update = (load<F>(value + v * kLanes) - recalled[v] * decay) * strength;
      store(record + update_at_ + v * kLanes, update);
      store(out + v * kLanes, fma(update, overlap, read[v] * decay));
    }
  }

  FORERUN_INLINE void apply(const float* record, const float* from, float* to) const {
    const float decay = record[decay_at_], *key = record + key_at_;
    F update[kPanelVectors];
    FORERUN_EACH(v, kPanelVectors) update[v] = load<F>(record + update_at_ + v * kLanes);
    for (int i = 0, rows = key_dim_; i < rows; i++, from += kPanel, to += kPanel) {
      prefetch_ahead(from);
      const F k = splat(key[i]);
      FORERUN_EACH(v, kPanelVectors) store(to + v * kLanes, fma(update[v], k, load<F>(from + v * kLanes) * decay));
    }
  }

  const int key_head;
  const size_t state_at;

 private:
  static FORERUN_INLINE void prefetch_ahead(const float* row) {
    FORERUN_EACH(line, kPanel / 16) __builtin_prefetch((const void*)(uintptr_t(row) + kPrefetchBytes + 64 * line));
  }

  const int key_dim_;
  const size_t key_at_, update_at_, decay_at_;
};

void prepare_delta(const Delta& d, const Tree& tree, int node, float* scratch) {
  const DeltaShape& shape = d.shape;
  const size_t row = tree.first_row + node - tree.first_node;
  const int size = shape.key_dim;
  float *queries = d.qkv + row * d.qkv_stride, *record = tree.records[node];
  for (int head = 0; head < shape.key_heads; head++) {
    normalize_head(queries + head * size, size, d.query_norm, scratch);
    normalize(pad(queries + (shape.key_heads + head) * size, size, scratch), d.key_norm.weight, size, d.key_norm.eps,
              record + shape.keys_at + head * padded(size));
  }
  float* strengths = d.gates + row * 2 * padded(shape.heads);
  const float* steps = strengths + padded(shape.heads);
  for (int i = 0; i < padded(shape.heads); i += kLanes) {
    store(strengths + i, sigmoid(load<F>(strengths + i)));
    const F step = softplus(load<F>(steps + i) + load<F>(d.step_bias + i));
    store(record + shape.decays_at + i, exp(load<F>(d.rates + i) * step));
  }
}

void run_delta(const Delta& d, const Tree& tree, int head, float* scratch) {
  const DeltaShape& shape = d.shape;
  const int size = shape.value_dim;
  auto place = [&](int index) { return scratch + size_t(index) * shape.key_dim * kPanel; };
  auto output = [&](size_t row) { return d.out + row * d.out_stride + head * size; };
  for (int column = 0; column < size; column += kPanel) {
    const DeltaPanel panel(shape, head, column);
    const int width = lesser(kPanel, size - column);
    for (const Step* step = tree.steps; step < tree.steps + tree.num_steps; step++) {
      const float* state = step->from == kNoPlace ? tree.state + panel.state_at : place(step->from);
      float* record = tree.records[step->node];
      if (step->node >= tree.first_node) {
        const size_t row = tree.first_row + step->node - tree.first_node;
        const float* qkv = d.qkv + row * d.qkv_stride;
        float value[kPanel], out[kPanel];
        pad(qkv + 2 * shape.key_heads * shape.key_dim + head * size + column, width, value);
        panel.score(state, record, qkv + panel.key_head * shape.key_dim, value,
                    d.gates[row * 2 * padded(shape.heads) + head], out);
        memcpy(output(row) + column, out, width * sizeof(float));
      }
      if (step->to != kNoPlace) panel.apply(record, state, place(step->to));
    }
  }
  for (int row = 0; row < tree.nodes - tree.first_node; row++)
    normalize_head(output(tree.first_row + row), size, d.out_norm, scratch);
}

void replay_delta(const DeltaShape& shape, int head, float* const* records, int count, const float* from, float* to) {
  for (int column = 0; column < shape.value_dim; column += kPanel) {
    const DeltaPanel panel(shape, head, column);
    for (int i = 0; i < count; i++) panel.apply(records[i], (i ? to : from) + panel.state_at, to + panel.state_at);
  }
}

}  // namespace
}  // namespace forerun
