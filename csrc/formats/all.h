// The list of weight formats.
#pragma once

#include "formats/format.h"

#include "formats/bf16.h"
#include "formats/f16.h"
#include "formats/f32.h"
#include "formats/q4.h"
#include "formats/q8.h"

namespace forerun {
namespace {

// Calls body<dtype>(), so that the format is known when the body is compiled.
template <class Body>
FORERUN_INLINE void with_format(Dtype dtype, Body body) {
  switch (dtype) {
    case Dtype::f32: return body.template operator()<Dtype::f32>();
    case Dtype::bf16: return body.template operator()<Dtype::bf16>();
    case Dtype::f16: return body.template operator()<Dtype::f16>();
    case Dtype::q8: return body.template operator()<Dtype::q8>();
    case Dtype::q4: return body.template operator()<Dtype::q4>();
  }
}

}  // namespace
}  // namespace forerun
