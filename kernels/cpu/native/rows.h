// Ops that treat each row of activations on its own.
#pragma once

#include "simd.h"

namespace continuo {

// residual += update (if there is one); out = weight * residual / rms(residual)
inline void rms_norm_row(float* residual, const float* update, const float* weight, float eps, float* out, int width) {
  Vec squares{};
  for (int i = 0; i < width; i += kLanes) {
    Vec x = load_up_to(residual + i, width - i);
    if (update) store_up_to(residual + i, x += load_up_to(update + i, width - i), width - i);
    squares = fma(x, x, squares);
  }
  float scale = 1.0f / std::sqrt(sum_of(squares) / float(width) + eps);
  for (int i = 0; i < width; i += kLanes)
    store_up_to(out + i, load_up_to(residual + i, width - i) * scale * load_up_to(weight + i, width - i), width - i);
}

// silu(gate) * up, computed as a matrix product reads it.
struct GatedRows {
  const float* gate_and_up;
  int64_t width;

  INLINE Vec at(int row, int column, int count) const {
    const float* from = gate_and_up + row * 2 * width + column;
    Vec gate = load_up_to(from, count), up = load_up_to(from + width, count);
    return gate / (1.0f + exp(-max(splat(-64.0f), gate))) * up;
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
