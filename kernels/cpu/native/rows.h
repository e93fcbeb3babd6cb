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

enum Function { kIdentity, kSilu, kGeluTanh, kGelu, kSigmoid, kRelu2, kClampedSwiglu };  // FUNCTIONS in arguments.py

INLINE Vec times_sigmoid(Vec x, Vec of) { return x / (1.0f + exp(-max(splat(-64.0f), of))); }

// With formula 7.1.26 of Abramowitz and Stegun for erf, which is within 1.5e-7.
INLINE Vec gelu(Vec x) {
  Vec z = abs(x) * 0.70710678f, t = 1.0f / fma(z, splat(0.3275911f), splat(1.0f)), series = splat(1.061405429f);
  UNROLL for (float term : {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f}) series = fma(series, t, splat(term));
  Vec tail = 0.5f * series * t * exp(-z * z);
  return x * (x < 0.0f ? tail : 1.0f - tail);
}

INLINE Vec soft_cap(Vec x, float cap) { return cap - 2 * cap / (1.0f + exp(min(splat(64.0f), x * (2 / cap)))); }

INLINE Vec apply(int function, Vec x) {
  switch (function) {
    case kSilu: return times_sigmoid(x, x);
    case kGeluTanh: return times_sigmoid(x, x * fma(x * x, splat(0.0713548163f), splat(1.5957691216f)));
    case kGelu: return gelu(x);
    case kSigmoid: return times_sigmoid(splat(1.0f), x);
    case kRelu2: return max(Vec{}, x) * x;
    default: return x;
  }
}

// `Activation` in configs/layers.py.
struct ActivationArgs {
  int32_t function, is_gated;
  float limit, alpha;
};

// An activation, computed as a matrix product reads it. A gated row holds its gates and then what they multiply.
struct ActivatedRows {
  const float* x;
  int64_t width;
  ActivationArgs activation;

  INLINE Vec at(int row, int column, int count) const {
    const float* from = x + (row * width << activation.is_gated) + column;
    Vec value = load_up_to(from, count);
    if (!activation.is_gated) return apply(activation.function, value);
    Vec gated = load_up_to(from + width, count);
    if (activation.function != kClampedSwiglu) return apply(activation.function, value) * gated;
    // With the limit first, `min` and `max` let a NaN through.
    Vec limit = splat(activation.limit), gate = min(limit, value);
    return times_sigmoid(gate, gate * activation.alpha) * (min(limit, max(-limit, gated)) + 1.0f);
  }
};

// Rotates the first `pairs` of the pairs that lie half a head apart. `angles` holds the cosines and then the sines.
inline void rotate_head(float* head, const float* angles, int pairs, int head_dim) {
  int half = head_dim / 2;
  for (int i = 0; i < pairs; i += kLanes) {
    int left = pairs - i;
    Vec cos = load_up_to(angles + i, left), sin = load_up_to(angles + pairs + i, left);
    Vec a = load_up_to(head + i, left), b = load_up_to(head + half + i, left);
    store_up_to(head + i, a * cos - b * sin, left);
    store_up_to(head + half + i, b * cos + a * sin, left);
  }
}

}  // namespace continuo
