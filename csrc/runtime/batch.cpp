#include "runtime/batch.h"

#include <algorithm>

#include "runtime/require.h"

namespace forerun {

void Batch::add(Pages& pages, int committed, const std::vector<int>& parents,
                const std::vector<int>& tokens, const std::vector<int>& logit_rows) {
  require(committed >= 0 && committed + parents.size() <= kMaxSize &&
              tokens_.size() + tokens.size() <= kMaxSize, "the cache has no such slot");
  require(!tokens.empty() && tokens.size() <= parents.size(), "every token needs a parent");
  const int pending = int(parents.size()), first = pending - int(tokens.size());
  for (int node = 0; node < pending; node++)
    require(parents[node] >= -1 && parents[node] < node, "a token's parent must come before it");
  for (int least = 0; int row : logit_rows) {
    require(row >= least && size_t(row) < tokens.size(), "logit rows must ascend within the segment");
    least = row + 1;
  }
  pages.claim(committed + first, committed + pending);

  Segment& segment = *segments_.emplace_back(
      new Segment{pages, {}, std::vector<std::vector<int>>(tokens.size()), int(tokens_.size()), int(tokens.size())});
  for (const Memory& page : pages.pages()) segment.table.push_back(page.get());
  int chain = 0;  // the pending tokens whose slot is their position
  while (chain < pending && parents[chain] == chain - 1) chain++;
  for (int node = first; node < pending; node++) {
    std::vector<int>& tail = segment.tails[node - first];
    int ancestor = node;
    for (; ancestor >= chain; ancestor = parents[ancestor]) tail.push_back(committed + ancestor);
    std::reverse(tail.begin(), tail.end());
    const int direct = committed + ancestor + 1;
    places_.push_back({segment.table.data(), direct + int(tail.size()) - 1, committed + node, direct, tail.data()});
  }
  tokens_.insert(tokens_.end(), tokens.begin(), tokens.end());
  for (int row : logit_rows) selected_.push_back(segment.first_row + row);
  slots_ = std::max(slots_, committed + pending);
}

}  // namespace forerun
