// 5-bit levels, with scales and minimums in two steps: Q5_K.
#pragma once

namespace forerun {
namespace {

template <>
struct Format<Dtype::q5_k> : TwoSteps<5, 0> {};

template <>
struct Source<Quant::q5_k> {
  static FORERUN_INLINE void repack(const StoredBlocks& from, Writing at) { repack_k<Dtype::q5_k>(from, at); }
};

}  // namespace
}  // namespace forerun
