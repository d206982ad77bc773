// The kernels, over the vector operations that the including file has defined.
#pragma once

// Each builds on those before it.
#include "kernels/arithmetic.h"
#include "kernels/pack.h"
#include "kernels/stage.h"
#include "kernels/tiles.h"
#include "kernels/multiply.h"
#include "kernels/attention.h"

namespace forerun {
namespace {

constexpr Kernels table(const char* name) {
  return {name, pack, unpack, normalize, stage, multiply, remember, attend, softmax, read};
}

}  // namespace
}  // namespace forerun
