// Ops that treat each row of activations on its own.
#pragma once

#include "simd.h"

namespace continuo {

// An RMS norm, or with a bias a layer norm.
struct Norm {
  const float *weight, *bias;
  float eps;
};

// residual += scale * update (if there is one); out = the norm of residual
inline void norm_row(float* residual, const float* update, float scale, const Norm& norm, float* out, int width) {
  Vec squares{}, total{};
  for (int i = 0; i < width; i += kLanes) {
    Vec x = load_up_to(residual + i, width - i);
    if (update) store_up_to(residual + i, x += scale * load_up_to(update + i, width - i), width - i);
    squares = fma(x, x, squares);
    total += x;
  }
  float mean = 0;
  if (norm.bias) {
    mean = sum_of(total) / float(width);
    squares = Vec{};
    for (int i = 0; i < width; i += kLanes) {
      Vec centred = load_up_to(residual + i, width - i, mean) - mean;
      squares = fma(centred, centred, squares);
    }
  }
  float inverse = 1.0f / std::sqrt(sum_of(squares) / float(width) + norm.eps);
  for (int i = 0; i < width; i += kLanes) {
    Vec normed = (load_up_to(residual + i, width - i) - mean) * inverse * load_up_to(norm.weight + i, width - i);
    store_up_to(out + i, norm.bias ? normed + load_up_to(norm.bias + i, width - i) : normed, width - i);
  }
}

enum Function { kIdentity, kSilu, kGeluTanh, kGelu };  // _FUNCTIONS in kernels/cpu/ops.py

INLINE Vec times_sigmoid(Vec x, Vec of) { return x / (1.0f + exp(-max(splat(-64.0f), of))); }

// With formula 7.1.26 of Abramowitz and Stegun for erf, which is within 1.5e-7.
INLINE Vec gelu(Vec x) {
  Vec z = abs(x) * 0.70710678f, t = 1.0f / fma(z, splat(0.3275911f), splat(1.0f)), series = splat(1.061405429f);
  UNROLL for (float term : {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f}) series = fma(series, t, splat(term));
  Vec tail = 0.5f * series * t * exp(-z * z);
  return x * (x < 0.0f ? tail : 1.0f - tail);
}

INLINE Vec soft_cap(Vec x, float cap) { return cap - 2 * cap / (1.0f + exp(min(splat(64.0f), x * (2 / cap)))); }

// An activation, computed as a matrix product reads it. A gated row holds its gates and then what they multiply.
struct ActivatedRows {
  const float* x;
  int64_t width;
  int function;
  bool is_gated;

  INLINE Vec at(int row, int column, int count) const {
    const float* from = x + (row * width << is_gated) + column;
    Vec value = load_up_to(from, count);
    if (function == kSilu) value = times_sigmoid(value, value);
    else if (function == kGeluTanh) value = times_sigmoid(value, value * fma(value * value, splat(0.0713548163f), splat(1.5957691216f)));
    else if (function == kGelu) value = gelu(value);
    return is_gated ? value * load_up_to(from + width, count) : value;
  }
};

// Rotates pairs that lie half a head apart. `angles` holds the cosines and then the sines.
inline void rotate_head(float* head, const float* angles, int head_dim) {
  int half = head_dim / 2;
  for (int i = 0; i < half; i += kLanes) {
    int left = half - i;
    Vec cos = load_up_to(angles + i, left), sin = load_up_to(angles + half + i, left);
    Vec a = load_up_to(head + i, left), b = load_up_to(head + half + i, left);
    store_up_to(head + i, a * cos - b * sin, left);
    store_up_to(head + half + i, b * cos + a * sin, left);
  }
}

}  // namespace continuo
