// A matrix whose format is known only at run time.
#pragma once

#include "compact.h"
#include "dense.h"
#include "matmul.h"
#include "quantized.h"

namespace continuo {

enum DType { kFloat32, kFloat16, kBFloat16, kInt8, kInt4, kCompact };

struct MatrixArgs { void* panels; const float* bias; int32_t outputs, inputs, dtype; };

template <class Body>
void with_type(const MatrixArgs& m, Body body) {
  auto as = [&](auto format) {
    using Format = decltype(format);
    body(Matrix<Format>{(typename Format::Weights*)m.panels, m.bias, m.outputs, m.inputs});
  };
  switch (m.dtype) {
#if defined(CONTINUO_AVX512)
    case kCompact: return as(Compact{});
#endif
    case kInt4: return as(Int4{});
    case kInt8: return as(Int8{});
    case kBFloat16: return as(Dense<BFloat>{});
    case kFloat16: return as(Dense<Half>{});
    default: return as(Dense<float>{});
  }
}

}  // namespace continuo
