#include "runtime/batch.h"

#include <algorithm>

#include "runtime/require.h"

namespace forerun {

void Batch::add(Cache& cache, const std::vector<int>& parents, const std::vector<int>& tokens,
                const std::vector<int>& logit_rows) {
  require(parents.size() <= kMaxSize && tokens_.size() + tokens.size() <= kMaxSize, "the pass has too many rows");
  require(!tokens.empty() && tokens.size() <= parents.size(), "every token needs a parent");
  const int committed = cache.length(), pending = int(parents.size()), first = pending - int(tokens.size());
  for (int node = 0; node < pending; node++)
    require(parents[node] >= -1 && parents[node] < node, "a token's parent must come before it");
  for (int least = 0; int row : logit_rows) {
    require(row >= least && size_t(row) < tokens.size(), "logit rows must ascend within the segment");
    least = row + 1;
  }
  cache.claim(first, pending);

  const int first_row = int(tokens_.size());
  Segment& segment = *segments_.emplace_back(std::make_unique<Segment>(cache, parents, first, first_row));
  int chain = 0;  // the pending tokens whose slot is their position
  while (chain < pending && parents[chain] == chain - 1) chain++;
  for (int node = first; node < pending; node++) {
    std::vector<int>& tail = segment.tails[node - first];
    int ancestor = node;
    for (; ancestor >= chain; ancestor = parents[ancestor]) tail.push_back(committed + ancestor);
    std::reverse(tail.begin(), tail.end());
    const int direct = committed + ancestor + 1, position = direct + int(tail.size()) - 1;
    all_.places.push_back({{segment.tables[kWhole].data(), segment.tables[kSliding].data()}, first_row + node - first,
                           position, position, committed + node, direct, tail.data()});
  }
  tokens_.insert(tokens_.end(), tokens.begin(), tokens.end());
  for (int row : logit_rows) with_logits_.places.push_back(all_.places[first_row + row]);
  all_.counts.push_back(int(tokens.size()));
  with_logits_.counts.push_back(int(logit_rows.size()));
  slots_ = std::max(slots_, committed + pending);
}

Batch::Selection Batch::seeing(Sight sight, Selection rows) const {
  Place* place = rows.places.data();
  for (size_t i = 0; i < segments_.size(); i++) {
    const int seen = segments_[i]->cache.length() + (sight == Sight::all ? int(segments_[i]->parents.size()) : 0);
    require(seen > 0, "the cache holds nothing to attend to");
    for (int row = 0; row < rows.counts[i]; row++, place++) place->direct = seen, place->last = seen - 1;
  }
  return rows;
}

Batch::Segment::Segment(const Cache& shared, const std::vector<int>& all_parents, int first_node, int first_row)
    : cache(shared), parents(all_parents), tables{cache.pages(kWhole).table(), cache.pages(kSliding).table()},
      tails(parents.size() - first_node), records(cache.records()),
      tree{cache.state(), records.data(), parents.data(), int(parents.size()), first_node, first_row, nullptr, 0, 0} {
  if (!cache.shape().deltas.empty()) plan_steps();
}

// The new tokens and their ancestors, in order. The last child of a token takes over its place.
void Batch::Segment::plan_steps() {
  std::vector<int> last_child(tree.nodes, -1), places(tree.nodes);
  auto is_needed = [&](int node) { return node >= tree.first_node || last_child[node] >= 0; };
  for (int node = tree.nodes - 1; node >= 0; node--)
    if (const int parent = parents[node]; is_needed(node) && parent >= 0 && last_child[parent] < 0) last_child[parent] = node;
  for (int node = 0; node < tree.nodes; node++) {
    if (!is_needed(node)) continue;
    const int parent = parents[node], from = parent < 0 ? kNoPlace : places[parent];
    const bool inherits = parent >= 0 && last_child[parent] == node;
    places[node] = last_child[node] < 0 ? kNoPlace : inherits ? from : tree.places++;
    steps.push_back({node, from, places[node]});
  }
  tree.steps = steps.data(), tree.num_steps = int(steps.size());
}

}  // namespace forerun
