// Weights kept as they were stored (float, Half or BFloat), multiplied in float32.
#pragma once

#include "simd.h"
#include "tile.h"

namespace continuo {

template <class W, int Step = 16>
struct Dense {
  using Plain = Dense;
  using Source = W;
  static constexpr int kStep = Step, kRowBytes = kPanel * sizeof(W);

  struct alignas(kCacheLine) Weights { W values[kStep][kPanel]; };
  struct Inputs { float values[kStep]; };

  static bool pack(const W (&source)[kPanel][kStep], Weights& to) {
    for (int column = 0; column < kPanel; column++)
      for (int k = 0; k < kStep; k++) to.values[k][place(column)] = source[column][k];
    return true;
  }

  static void read(const Weights& from, int column, int count, float* to) {
    for (int k = 0; k < count; k++) to[k] = widen(from.values[k][place(column)]);
  }

  static INLINE void prepare(const Vec (&x)[kStep / kLanes], Inputs& to) { std::memcpy(to.values, x, sizeof x); }

  template <int Rows>
  __attribute__((noinline)) static void multiply(const Tile<Dense>& tile) {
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
        add_row(sums, low, high, x, k);
      }
    }
    tile.end(sums);
  }

  template <int Rows>
  static INLINE void add_row(Vec (&sums)[Rows][2], Vec low, Vec high, const Inputs* x, int k) {
    UNROLL for (int r = 0; r < Rows; r++) {
      Vec value = splat(x[r].values[k]);
      sums[r][0] = fma(value, low, sums[r][0]);
      sums[r][1] = fma(value, high, sums[r][1]);
    }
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
