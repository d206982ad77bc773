// The tokens of one pass, and where each sits in its cache.
#pragma once

#include <memory>
#include <vector>

#include "runtime/cache.h"

namespace forerun {

// What a token attends to besides the committed ones: itself and its ancestors, all that is pending, or nothing.
enum class Sight { causal, all, committed };

class Batch {
 public:
  // `parents` covers all pending tokens of the cache; `tokens` are the last of them.
  void add(Cache& cache, const std::vector<int>& parents, const std::vector<int>& tokens,
           const std::vector<int>& logit_rows);

 private:
  friend class Program;
  struct Segment {
    Segment(const Cache& cache, const std::vector<int>& parents, int first_node, int first_row);
    void plan_steps();

    Cache cache;  // a share in its memory, which so outlives the pass whatever Python does meanwhile
    std::vector<int> parents;
    std::array<std::vector<uint8_t*>, kPageKinds> tables;
    std::vector<std::vector<int>> tails;
    std::vector<float*> records;
    std::vector<Step> steps;
    Tree tree;
  };
  // Some of the rows: all, or those whose logits are wanted.
  struct Selection {
    std::vector<Place> places;
    std::vector<int> counts;  // for each segment
  };

  Selection seeing(Sight sight, Selection rows) const;  // for a sight other than causal

  std::vector<std::unique_ptr<Segment>> segments_;
  std::vector<int> tokens_;
  Selection all_, with_logits_;
  int slots_ = 0;  // the most that a cache uses
};

}  // namespace forerun
