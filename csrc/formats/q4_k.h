// 4-bit levels, with scales and minimums in two steps: Q4_K.
#pragma once

namespace forerun {
namespace {

template <>
struct Format<Dtype::q4_k> : TwoSteps<4, 0> {};

template <>
struct Source<Quant::q4_k> {
  static FORERUN_INLINE void repack(const StoredBlocks& from, Writing at) { repack_k<Dtype::q4_k>(from, at); }
};

}  // namespace
}  // namespace forerun
