// The tokens of one pass, and where each sits in its cache.
#pragma once

#include <memory>
#include <vector>

#include "runtime/cache.h"

namespace forerun {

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

}  // namespace forerun
