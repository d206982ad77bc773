// The kernels, over the vector operations that the including file has defined.
#pragma once

// Each builds on those before it.
#include "ops/arithmetic.h"
#include "formats/all.h"
#include "ops/pack.h"
#include "ops/dots.h"
#include "ops/stage.h"
#include "ops/tiles.h"
#include "ops/quantized_tile.h"
#include "ops/multiply.h"
#include "ops/remember.h"
#include "ops/attention.h"
#include "ops/convolution.h"
#include "ops/delta.h"

namespace forerun {
namespace {

constexpr Kernels table(const char* name) {
  return {name, pack, repack, unpack, normalize, stage, multiply, remember, attend, merge,
          convolve, prepare_delta, run_delta, replay_delta, highest, exponentials, softmax, read};
}

}  // namespace
}  // namespace forerun
