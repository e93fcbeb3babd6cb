// Weights kept as they were stored (float, Half or BFloat), multiplied in float32.
#pragma once

#include "format.h"
#include "simd.h"

namespace continuo {

template <class W, int Step = 16>
struct Dense {
  static constexpr int kStep = Step, kFetchesPerInput = ceil_div(kPanel * sizeof(W), kCacheLine);
  static constexpr int kFetches = kStep * kFetchesPerInput;

  struct alignas(kCacheLine) Weights { W values[kStep][kPanel]; };
  struct Inputs { float values[kStep]; };

  static constexpr Format format(const char* name) {
    constexpr Kernels kernels = kernels_of<Dense, kRegisters == 32 ? 12 : 5>();
    return {name, kNoExtension, kStep, 0, sizeof(Inputs), kernels, kernels, 0, pack, read, nullptr, prepare};
  }

  template <int Rows>
  static void multiply(const Tile& tile) {
    Vec sums[Rows][2];
    tile.begin(sums);
    Lookahead ahead = tile.ahead;
    auto* weights = static_cast<const W*>(tile.weights);
    for (auto *x = static_cast<const Inputs*>(tile.inputs), *end = x + tile.steps * Rows; x < end; x += Rows) {
#pragma GCC unroll 4
      for (int k = 0; k < kStep; k++, weights += kPanel) {
        ahead.fetch<Rows>(kFetchesPerInput);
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

  static void pack(const PanelSource& source, void* panel) {
    for (int step = 0; step * kStep < source.inputs; step++) pack_step(source, step, static_cast<Weights*>(panel)[step]);
  }

  static void pack_step(const PanelSource& source, int step, Weights& to) {
    for (int column = 0; column < kPanel; column++) {
      float values[kStep];
      source.read(column, step * kStep, kStep, values);
      for (int k = 0; k < kStep; k++) narrow(values[k], &to.values[k][place(column)]);
    }
  }

  static void read(const void*, const void* weights, int column, float* to) {
    for (int k = 0; k < kStep; k++) to[k] = widen(static_cast<const Weights*>(weights)->values[k][place(column)]);
  }

  static void prepare(const float* x, int steps, void* to, int stride) {
    for (int step = 0; step < steps; step++) std::memcpy(static_cast<Inputs*>(to) + step * stride, x + step * kStep, sizeof(Inputs));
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
