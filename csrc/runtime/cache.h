// What a model remembers of one sequence. Copies share their memory until one of them writes.
//
// Pending token i has the slot `length + i` in the pages. Recurrent layers leave their state as it
// is during a pass, and write a record for each token, from which `commit` brings the state forward.
#pragma once

#include <memory>
#include <vector>

#include "runtime/pages.h"

namespace forerun {

class Cache {
 public:
  explicit Cache(const CacheShape& shape);

  int length() const { return length_; }
  int earliest() const;          // the least length that `fork` takes
  Cache fork(int length) const;  // with nothing pending
  Cache empty() const;           // one that reuses the same records

  // A longer one for the caller to fill. It shares the full pages that never slide, and all else is zero.
  Cache extended(int length) const;
  // A fork whose last pages show nothing of any later token.
  Cache cleared() const;

  // Makes room for `count` pending tokens, of which those from `first` are about to be written.
  void claim(int first, int count);
  // Keeps these pending tokens, and drops the others. If it throws, nothing has changed.
  void commit(const std::vector<int>& path, int threads);

  const CacheShape& shape() const { return *shape_; }
  const Pages& pages(PageKind kind) const { return pages_[kind]; }
  const float* state() const { return (const float*)state_.get(); }
  Memory state_memory() const { return state_; }
  std::vector<float*> records() const;

 private:
  void replay(const std::vector<int>& path, int threads);

  std::shared_ptr<const CacheShape> shape_;
  std::shared_ptr<Recycler> recycler_;
  std::array<Pages, kPageKinds> pages_;
  Memory state_;
  std::vector<Memory> records_;
  int length_ = 0, pending_ = 0;
};

}  // namespace forerun
