// bfloat16 weights in 12.25 bits each, with no loss, multiplied in float32. It is for the matrices that must be exact.
//
// Nearly all of a step's exponents lie within 16 of its largest, so four bits and a shared base replace eight.
// That frees a nibble in each weight, and three rows' nibbles carry a fourth row. The few weights outside the
// window are listed whole. A matrix with too many of those, such as a sparse one, must stay `Dense`.
#pragma once

#include <array>

#include "dense.h"
#include "format.h"
#include "simd.h"

#if defined(CONTINUO_AVX512)
namespace continuo {

struct Lossless {
  using Plain = Dense<BFloat, 64>;
  using Inputs = Plain::Inputs;
  static constexpr int kStep = Plain::kStep, kMostOutliers = 14;

  struct Outlier { uint16_t place, bits; };
  struct Weights {
    uint32_t bases;  // the base, twice
    Outlier outliers[kMostOutliers + 1];  // in order, and then one past every place
    Bits rows[kStep / 4][3];
  };

  static constexpr int kFetches = sizeof(Weights) / kCacheLine;

  static constexpr Format format(const char* name) {
    Format format = Plain::format(name);
    format.packed = kernels_of<Lossless, 8>();
    format.least_unpacked_rows = 25;
    format.pack = pack;
    format.read = read;
    format.unpack = unpack;
    return format;
  }

  static void pack(const PanelSource& source, void* panel) {
    for (int step = 0; step * kStep < source.inputs && *source.fits; step++)
      if (!pack_step(source, step, static_cast<Weights*>(panel)[step])) *source.fits = false;
  }

  static bool pack_step(const PanelSource& source, int step, Weights& to) {
    Plain::Weights plain;
    Plain::pack_step(source, step, plain);
    auto words = bit_cast<std::array<uint16_t, kStep * kPanel>>(plain);
    uint16_t top = 15 << 7;
    for (uint16_t word : words) top = std::max<uint16_t>(top, word & kExponent);
    const uint16_t base = top - (15 << 7);
    to.bases = twice(base);
    int num_outliers = 0;
    for (int first = 0; first < kStep * kPanel; first += kPanel) {
      uint16_t least = kExponent;
      for (int i = first; i < first + kPanel; i++) least = std::min<uint16_t>(least, words[i] & kExponent);
      for (int i = first; least < base && i < first + kPanel; i++)
        if ((words[i] & kExponent) < base) {
          if (num_outliers == kMostOutliers) return false;
          to.outliers[num_outliers++] = {uint16_t(i), std::exchange(words[i], base)};
        }
    }
    to.outliers[num_outliers] = {0xffff, 0};
    for (int k = 0; k < kStep; k += 4) {
      auto row = [&](int i) { return load_as<Bits>(&words[(k + i) * kPanel]) - twice(base); };
      Bits last = row(3), high = last << 3 & twice(0x3800);
      to.rows[k / 4][0] = row(0) | (last << 11 & kFree);
      to.rows[k / 4][1] = row(1) | (last << 7 & kFree);
      to.rows[k / 4][2] = row(2) | high | (last >> 1 & twice(0x4000));
    }
    return true;
  }

  static void unpack(const void*, const void* weights, int steps, void* to) {
    for (int step = 0; step < steps; step++) {
      const Weights& from = static_cast<const Weights*>(weights)[step];
      const Outlier* outlier = from.outliers;
      for (int k = 0; k < kStep; k += 4) {
        Bits rows[4];
        restore(from, k, outlier, rows);
        UNROLL for (int i = 0; i < 4; i++) store_as(static_cast<Plain::Weights*>(to)[step].values[k + i], rows[i]);
      }
    }
  }

  static void read(const void* header, const void* weights, int column, float* to) {
    Plain::Weights plain;
    unpack(header, weights, 1, &plain);
    Plain::read(header, &plain, column, to);
  }

  template <int Rows>
  static void multiply(const Tile& tile) {
    Vec sums[Rows][2];
    tile.begin(sums);
    Lookahead ahead = tile.ahead;
    auto* x = static_cast<const Inputs*>(tile.inputs);
    for (auto *weights = static_cast<const Weights*>(tile.weights), *end = weights + tile.steps; weights < end; weights++, x += Rows) {
      const Outlier* outlier = weights->outliers;
      ahead.fetch<Rows>(1);
      for (int k = 0; k < kStep; k += 4) {
        ahead.fetch<Rows>(3);
        Bits rows[4];
        restore(*weights, k, outlier, rows);
        UNROLL for (int i = 0; i < 4; i++) Plain::add_row(sums, (Vec)(rows[i] << 16), (Vec)(rows[i] & 0xffff0000u), x, k + i);
      }
    }
    tile.end(sums);
  }

 private:
  static constexpr uint32_t twice(uint32_t half) { return half << 16 | half; }
  static constexpr uint16_t kExponent = 0x7f80;
  static constexpr uint32_t kFree = 0x78007800;

  // Rows k to k + 3, as `Plain` has them.
  static INLINE void restore(const Weights& from, int k, const Outlier*& outlier, Bits (&rows)[4]) {
    Bits a = from.rows[k / 4][0], b = from.rows[k / 4][1], c = from.rows[k / 4][2];
    rows[0] = a & ~kFree;
    rows[1] = b & ~kFree;
    rows[2] = c & ~kFree;
    rows[3] = (a >> 11 & twice(0xf)) | (b >> 7 & twice(0xf0)) | (c >> 3 & twice(0x700)) | (c << 1 & twice(0x8000));
    UNROLL for (Bits& row : rows) row += from.bases;
    for (; __builtin_expect(outlier->place < (k + 4) * kPanel, 0); outlier++) {
      int word = outlier->place / 2 - k * kLanes, shift = outlier->place % 2 * 16;
      UNROLL for (int i = 0; i < 4; i++) {
        Bits mended = (rows[i] & ~(0xffffu << shift)) | uint32_t{outlier->bits} << shift;
        rows[i] = lane_indices() == word - i * kLanes ? mended : rows[i];
      }
    }
  }
};

}  // namespace continuo
#endif
