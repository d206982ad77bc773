// A list of fused ops over numbered buffers. Python records a model's ops once, and each pass
// replays them without returning to the interpreter. Shapes are checked as ops are recorded.
#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <vector>

#include "runtime/batch.h"
#include "runtime/matrix.h"

namespace forerun {

using Vector = std::vector<float>;  // empty for none

// RMS normalisation. One without weights stands for no norm.
struct Norm {
  Vector weight;
  float eps = 0;
};

// How positions reach attention. Without frequencies, nothing is rotated.
struct Rope {
  bool operator==(const Rope&) const = default;

  Vector frequencies;  // radians a position, for each pair of a head's leading dimensions
  float scale = 1;     // of the cosines and sines
  // Queries are multiplied by 1 + query_growth * ln(1 + floor(position / growth_period)).
  float query_growth = 0;
  int growth_period = 1;
};

struct LinearOptions {
  Norm norm;  // of the input
  Vector bias;
  Finish finish;
  int first_column = 0;  // matrices in several formats may each fill some panels of one buffer
};

struct AttentionOptions {
  int layer, heads;  // the cache's shape gives that layer's KV heads and their size
  float scale;
  Rope rope;
  int window = 0;
  float softcap = 0;
  Norm query_norm, key_norm;
};

class Program {
 public:
  using Weights = std::shared_ptr<Matrix>;
  struct Result {
    int buffer;
    float* data;
    size_t rows, width;
  };

  explicit Program(const CacheShape& cache) : cache_(cache) {}

  int buffer(int width);
  void embed(Weights table, int out, float scale);
  void linear(Weights matrix, int in, int out, LinearOptions options);
  void attention(int qkv, int out, AttentionOptions options);
  void normalize(int in, int out, Norm norm);
  void add_normalized(int in, int out, Norm norm);  // a residual connection, after a norm
  void select(int buffer);  // keeps only the rows whose logits are wanted

  void run(const Batch& batch, const std::vector<Result>& results, int threads);

 private:
  struct Pass {
    const Batch& batch;
    Team& team;
    std::vector<Rows> buffers;
    std::vector<Vector> rotations;  // for each of ropes_
    Rows& write(int buffer, int rows);
  };

  int width(int buffer) const;
  size_t rope_index(const Rope& rope);
  static Vector rotations(const Rope& rope, const Batch& batch);
  void attend(Pass& pass, const Attention& attention) const;
  void record(std::function<void(Pass&)> op);

  const CacheShape cache_;
  std::mutex mutex_;
  std::vector<Rope> ropes_;  // the distinct ones, so that layers share their tables
  std::vector<int> widths_;
  std::vector<Scratch> storage_;
  std::vector<std::function<void(Pass&)>> ops_;
};

}  // namespace forerun
