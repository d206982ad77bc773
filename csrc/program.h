// A list of fused ops over numbered buffers. Python records a model's ops once, and each pass
// replays them without returning to the interpreter. Shapes are checked as ops are recorded.
#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <vector>

#include "cache.h"
#include "matrix.h"

namespace forerun {

// The tokens of one pass, and where each sits in its cache.
class Batch {
 public:
  // `parents` covers all pending tokens of the cache; `tokens` are the last of them.
  void add(Pages& pages, int committed, const std::vector<int>& parents,
           const std::vector<int>& tokens, const std::vector<int>& logit_rows);
  size_t logit_rows() const { return selected_.size(); }

 private:
  friend class Program;
  struct Segment {
    Pages pages;  // a share in them, so that they outlive the pass whatever Python does meanwhile
    std::vector<uint8_t*> table;
    std::vector<std::vector<int>> tails;
    int first_row, rows;
  };
  std::vector<std::unique_ptr<Segment>> segments_;
  std::vector<int> tokens_, selected_;
  std::vector<Place> places_;
  int slots_ = 0;  // the most that a cache uses
};

class Program {
 public:
  using Vector = std::vector<float>;  // empty for none
  using Weights = std::shared_ptr<Matrix>;
  struct Result {
    int buffer;
    float* data;
    size_t rows, width;
  };

  Program(const CacheShape& cache, Vector rope_frequencies, float rope_scale, float eps);

  int buffer(int width);
  void embed(Weights table, int out);
  void linear(Weights matrix, int in, int out, Epilogue epilogue, Vector norm, Vector bias);
  void attention(int qkv, int out, int layer, int heads, int window, Vector query_norm, Vector key_norm);
  void normalize(int in, int out, Vector weight);
  void select(int buffer);  // keeps only the rows whose logits are wanted

  void run(const Batch& batch, const std::vector<Result>& results, int threads);

 private:
  struct Pass {
    const Batch& batch;
    Team& team;
    std::vector<Rows> buffers;
    Vector rotations;
    Rows& write(int buffer, int rows);
  };

  int width(int buffer) const;
  Vector rotations(const Batch& batch) const;
  void attend(Pass& pass, const Attention& attention) const;
  void record(std::function<void(Pass&)> op);

  const CacheShape cache_;
  const Vector frequencies_;
  const float rope_scale_, eps_;
  std::mutex mutex_;
  std::vector<int> widths_;
  std::vector<Scratch> storage_;
  std::vector<std::function<void(Pass&)>> ops_;
};

}  // namespace forerun
