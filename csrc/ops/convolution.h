// A causal convolution of each channel, over a token and its ancestors.
#pragma once

namespace forerun {
namespace {

void convolve(const Convolution& c, const Tree& tree, int begin, int end) {
  const ConvolutionShape& shape = c.shape;
  const size_t size = padded(shape.channels);
  for (int node = tree.first_node; node < tree.nodes; node++) {
    const size_t row = tree.first_row + node - tree.first_node;
    memcpy(tree.records[node] + shape.record_at + begin, c.in + row * size + begin, (end - begin) * sizeof(float));
    float* out = c.out + row * size;
    for (int i = begin; i < end; i += kLanes) store(out + i, c.bias ? load<F>(c.bias + i) : F{});
    // Before the root, -1 is the last committed token, -2 the one before it, and so on.
    for (int tap = shape.taps - 1, at = node; tap >= 0; tap--, at = at < 0 ? at - 1 : tree.parents[at]) {
      const float* input = at < 0 ? tree.state + shape.state_at + (-1 - at) * size : tree.records[at] + shape.record_at;
      for (int i = begin; i < end; i += kLanes)
        store(out + i, fma(load<F>(c.weights + tap * size + i), load<F>(input + i), load<F>(out + i)));
    }
    if (c.silu)
      for (int i = begin; i < end; i += kLanes) store(out + i, silu(load<F>(out + i)));
  }
}

}  // namespace
}  // namespace forerun
