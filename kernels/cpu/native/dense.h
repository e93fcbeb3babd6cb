// Weights kept as they were stored (float, Half or BFloat), multiplied in float32.
#pragma once

#include "simd.h"
#include "tile.h"

namespace continuo {

template <class W>
struct Dense {
  using Source = W;
  static constexpr int kStep = 16;

  struct Weights { W values[kStep][kPanel]; };
  struct Inputs { float values[kStep]; };

  static void pack(const W (&source)[kPanel][kStep], Weights& to) {
    for (int column = 0; column < kPanel; column++)
      for (int k = 0; k < kStep; k++) to.values[k][place(column)] = source[column][k];
  }

  static float weight(const Weights& from, int column, int k) { return widen(from.values[k][place(column)]); }

  static INLINE void prepare(const Vec (&x)[kStep / kLanes], Inputs& to) { std::memcpy(to.values, x, sizeof x); }

  template <int Rows>
  __attribute__((noinline)) static void multiply(const Tile<Dense>& tile) {
    constexpr int kRowBytes = kPanel * sizeof(W);
    Vec sums[Rows][2];
    tile.begin(sums);
    Lookahead ahead = tile.ahead;
    const int64_t stride = ahead.stride<kRowBytes>();
    const W* weights = tile.weights->values[0];
    for (const Inputs *x = tile.inputs, *end = x + tile.steps * Rows; x < end; x += Rows) {
#pragma GCC unroll 4
      for (int k = 0; k < kStep; k++, weights += kPanel) {
        ahead.fetch<kRowBytes, Rows>(stride);
        Vec low, high;
        load_row(weights, low, high);
        UNROLL for (int r = 0; r < Rows; r++) {
          Vec value = splat(x[r].values[k]);
          sums[r][0] = fma(value, low, sums[r][0]);
          sums[r][1] = fma(value, high, sums[r][1]);
        }
      }
    }
    tile.end(sums);
  }

 private:
  // In bf16 the two halves of a panel alternate, so one shift and one mask widen them.
  static constexpr int place(int column) {
    return std::is_same_v<W, BFloat> ? column % kLanes * 2 + column / kLanes : column;
  }

  static INLINE void load_row(const W* from, Vec& low, Vec& high) {
    if constexpr (std::is_same_v<W, BFloat>) {
      Bits pairs = load_as<Bits>(from);
      low = (Vec)(pairs << 16);
      high = (Vec)(pairs & 0xffff0000u);
    } else {
      low = load(from);
      high = load(from + kLanes);
    }
  }
};

}  // namespace continuo
