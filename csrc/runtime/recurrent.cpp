// The program's ops for layers that keep a state in place of keys and values.
#include <algorithm>

#include "runtime/dispatch.h"
#include "runtime/program.h"
#include "runtime/require.h"

namespace forerun {

constexpr int kChannelsAtOnce = 512;

void Program::convolve(int in, int out, int layer, Vector weights, Vector bias, bool silu) {
  require(layer >= 0 && size_t(layer) < cache_.convolutions.size(), "no such layer");
  const ConvolutionShape shape = cache_.convolutions[layer];
  const int channels = shape.channels, size = padded(channels);
  require(width(in) == channels && width(out) == channels && weights.size() == size_t(shape.taps) * channels,
          "the convolution does not fit its buffers");
  pad(bias, channels);
  Vector taps(size_t(shape.taps) * size);
  for (int tap = 0; tap < shape.taps; tap++) std::copy_n(&weights[tap * channels], channels, &taps[tap * size]);
  record([=](Pass& pass) {
    const Rows x = pass.whole(in);
    const Convolution convolution{shape, taps.data(), data_or_null(bias), silu, x.data, pass.write(out, x.count).data};
    pass.team.for_each(ceil_div(size, kChannelsAtOnce), [&](int task, int) {
      const int begin = task * kChannelsAtOnce, end = std::min(size, begin + kChannelsAtOnce);
      for (const auto& segment : pass.batch.segments_) kernels().convolve(convolution, segment->tree, begin, end);
    });
  });
}

void Program::delta(int qkv, int gates, int out, DeltaOptions o) {
  require(o.layer >= 0 && size_t(o.layer) < cache_.deltas.size(), "no such layer");
  const DeltaShape shape = cache_.deltas[o.layer];
  const int values = shape.heads * shape.value_dim;
  require(width(qkv) == 2 * shape.key_heads * shape.key_dim + values && width(gates) == 2 * padded(shape.heads) &&
              width(out) == values, "the heads do not fit their buffers");
  require(!o.rates.empty() && !o.step_bias.empty() && !o.key_norm.weight.empty(), "the delta net lacks weights");
  pad(o.rates, shape.heads), pad(o.step_bias, shape.heads), pad(o.out_norm.weight, shape.value_dim);
  pad(o.query_norm.weight, shape.key_dim), pad(o.key_norm.weight, shape.key_dim);
  record([=](Pass& pass) {
    const Rows x = pass.whole(qkv), g = pass.whole(gates), y = pass.write(out, x.count);
    const Delta delta{shape, o.query_norm.view(), o.key_norm.view(), o.out_norm.view(), o.rates.data(), o.step_bias.data(),
                      x.data, x.stride(), g.data, y.data, y.stride()};
    const auto& segments = pass.batch.segments_;
    std::vector<std::pair<const Tree*, int>> nodes;
    for (const auto& segment : segments) {
      const Tree& tree = segment->tree;
      pass.reserve_scratch(size_t(tree.places + 1) * shape.key_dim * kPanel + padded(shape.value_dim));
      for (int node = tree.first_node; node < tree.nodes; node++) nodes.emplace_back(&tree, node);
    }
    pass.team.for_each(x.count, [&](int row, int worker) {
      kernels().prepare_delta(delta, *nodes[row].first, nodes[row].second, pass.scratch(worker));
    });
    require(segments.size() * shape.heads <= INT32_MAX, "the pass has too many segments");
    pass.team.for_each(int(segments.size()) * shape.heads, [&](int task, int worker) {
      kernels().run_delta(delta, segments[task / shape.heads]->tree, task % shape.heads, pass.scratch(worker));
    });
  });
}

}  // namespace forerun
