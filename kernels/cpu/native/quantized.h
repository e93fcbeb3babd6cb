// 8-bit and 4-bit weights, multiplied as integers with activations rounded to 8 bits.
//
// A step is a group that shares its scales; kernels/quantize.py describes the weights' side. In both
// formats one operand has an offset and the other none, so a step adds
//   input.scale * weights.scale * dot + input.term * weights.term
// where the terms are one side's offset and the other's sum. No activation's scale spans rows.
#pragma once

#include "dots.h"
#include "simd.h"
#include "tile.h"

namespace continuo {

template <int Step, int Width>
struct QuantizedLayout {
  using Source = float;
  static constexpr int kStep = Step, kQuads = Step / 4, kVectors = Step / kLanes, kQuadBytes = kPanel * Width / 2;

  struct Weights {
    uint8_t quads[kQuads][kQuadBytes];  // each lane has four consecutive inputs of one output
    Half scale[kPanel], term[kPanel];
  };
  struct Inputs {
    uint8_t values[Step];
    float scale, term;
  };

  // Half a panel's step, with one output in each lane.
  static void transpose(const float (&source)[kPanel][Step], int half, Vec (&to)[Step]) {
    for (int k = 0; k < Step; k++)
      for (int lane = 0; lane < kLanes; lane++) to[k][lane] = source[half * kLanes + lane][k];
  }

  // Stores `values` in 16 bits, and returns what they have become.
  static Vec keep(Vec values, Half* to) {
    for (int lane = 0; lane < kLanes; lane++) narrow(values[lane], to + lane);
    return load(to);
  }

  // The same for a scale, which must not shrink or become zero.
  static Vec keep_scale(Vec scale, Half* to) { return keep(scale * (1 + 0x1p-10f) + 0x1p-24f, to); }
};

// Leaves a tall tile's sums in memory, or gcc gives them the registers that the dot products need.
template <int Rows>
INLINE void spill(Vec (&sums)[Rows][2]) {
  if (4 * Rows + 4 > kRegisters) __asm__ volatile("" : "+m"(sums));
}

template <class Format, int Rows>
INLINE void multiply_quantized(const Tile<Format>& tile) {
  constexpr int kScaleBytes = 2 * kPanel * sizeof(Half);
  Vec sums[Rows][2];
  tile.begin(sums);
  Lookahead ahead = tile.ahead;
  const int64_t stride = ahead.stride<Format::kQuadBytes>(), scale_stride = ahead.stride<kScaleBytes>();
  const auto* x = tile.inputs;
  for (const auto *weights = tile.weights, *end = weights + tile.steps; weights < end; weights++, x += Rows) {
    spill(sums);
    Ints dots[Rows][2] = {};
    UNROLL for (int quad = 0; quad < Format::kQuads; quad++) {
      ahead.fetch<Format::kQuadBytes, Rows>(stride);
      Bits halves[2];
      Format::load_quads(weights->quads[quad], halves);
      UNROLL for (int r = 0; r < Rows; r++) {
        Bits values = splat_bytes(x[r].values + 4 * quad);
        UNROLL for (int half = 0; half < 2; half++) dots[r][half] = Format::add(dots[r][half], values, halves[half]);
      }
    }
    ahead.fetch<kScaleBytes, Rows>(scale_stride);
    spill(sums);
    UNROLL for (int half = 0; half < 2; half++) {
      Vec scale = load(weights->scale + half * kLanes), term = load(weights->term + half * kLanes);
      UNROLL for (int r = 0; r < Rows; r++) {
        Vec shifted = fma(splat(x[r].term), term, sums[r][half]);
        sums[r][half] = fma(to_floats(Format::total(dots[r][half])), x[r].scale * scale, shifted);
      }
    }
  }
  tile.end(sums);
}

// weight = scale * (-127 to 127). Activations span their group's range with 0 to 255.
struct Int8 : QuantizedLayout<64, 8> {
  using Plain = Int8;

  static bool pack(const float (&source)[kPanel][kStep], Weights& to) {
    for (int half = 0; half < 2; half++) {
      Vec w[kStep], largest{}, total{};
      transpose(source, half, w);
      for (int k = 0; k < kStep; k += 2) {
        largest = max(max(abs(w[k]), abs(w[k + 1])), largest);
        // A pair that sums to at most 128 cannot overflow 16 bits. It costs half a bit of precision.
        if (kPairsSaturate) largest = max(abs(w[k] + w[k + 1]), largest);
      }
      Vec scale = keep_scale(largest / 127.0f, to.scale + half * kLanes), inverse = 1.0f / scale;
      for (int quad = 0; quad < kQuads; quad++) {
        Bits bytes{};
        for (int i = 0; i < 4; i++) {
          Vec level = nearest(clamp(w[4 * quad + i] * inverse, -127, 127));
          total += level;
          bytes |= ((Bits)to_ints(level) & 0xff) << 8 * i;
        }
        std::memcpy(to.quads[quad] + half * sizeof bytes, &bytes, sizeof bytes);
      }
      keep(total * scale, to.term + half * kLanes);
    }
    return true;
  }

  static void read(const Weights& from, int column, int count, float* to) {
    for (int k = 0; k < count; k++) to[k] = widen(from.scale[column]) * int8_t(from.quads[k / 4][4 * column + k % 4]);
  }

  static INLINE void prepare(const Vec (&x)[kVectors], Inputs& to) {
    Vec low = x[0], high = x[0], poison{};
    UNROLL for (Vec values : x) {
      low = min(values, low);
      high = max(values, high);
      poison = fma(values, Vec{}, poison);  // NaN, once a value is not finite: rounding must not hide that
    }
    float least = min_of(low), scale = (max_of(high) - least) / 255, inverse = 1 / (scale + kLeastScale);
    constexpr int kShift = kFirstIsUnsigned ? 0 : 128;
    UNROLL for (int i = 0; i < kVectors; i++)
      store_bytes(to.values + i * kLanes, nearest_ints((x[i] - least) * inverse) - kShift);
    to.scale = scale;
    to.term = any_nan(poison) ? NAN : least + kShift * scale;
  }

  static INLINE void load_quads(const uint8_t* from, Bits (&halves)[2]) {
    halves[0] = load_as<Bits>(from);
    halves[1] = load_as<Bits>(from + sizeof(Bits));
  }

  static INLINE Ints add(Ints sums, Bits inputs, Bits weights) { return dot(sums, inputs, weights); }
  static INLINE Ints total(Ints sums) { return sums; }

  template <int Rows>
  __attribute__((noinline)) static void multiply(const Tile<Int8>& tile) { multiply_quantized<Int8, Rows>(tile); }
};

// weight = term + scale * (0 to 15); a byte's two nibbles belong to the two halves of the panel.
// Activations are scaled to -127 to 127.
struct Int4 : QuantizedLayout<32, 4> {
  using Plain = Int4;

  static bool pack(const float (&source)[kPanel][kStep], Weights& to) {
    Bits bytes[kQuads] = {};
    for (int half = 0; half < 2; half++) {
      Vec w[kStep];
      transpose(source, half, w);
      Grid best = fit(w);
      Grid kept{keep_scale(best.scale, to.scale + half * kLanes), keep(best.least, to.term + half * kLanes)};
      Vec inverse = 1.0f / kept.scale;
      for (int k = 0; k < kStep; k++) bytes[k / 4] |= (Bits)to_ints(level(w[k], kept.least, inverse)) << (k % 4 * 8 + half * 4);
    }
    std::memcpy(to.quads, bytes, sizeof bytes);
    return true;
  }

  // For weights that come quantised. `to` starts as zeros.
  static void place(const int8_t* levels, Half scale, Half offset, int column, Weights& to) {
    for (int k = 0; k < kStep; k++) to.quads[k / 4][4 * (column % kLanes) + k % 4] |= levels[k] << column / kLanes * 4;
    to.scale[column] = scale;
    to.term[column] = offset;
  }

  static void read(const Weights& from, int column, int count, float* to) {
    for (int k = 0; k < count; k++) {
      int nibble = from.quads[k / 4][4 * (column % kLanes) + k % 4] >> column / kLanes * 4 & 15;
      to[k] = widen(from.term[column]) + widen(from.scale[column]) * nibble;
    }
  }

  static INLINE void prepare(const Vec (&x)[kVectors], Inputs& to) {
    Vec largest{}, total{};
    UNROLL for (Vec values : x) largest = max(abs(values), largest);
    float scale = max_of(largest) / 127, inverse = 1 / (scale + kLeastScale);
    UNROLL for (int i = 0; i < kVectors; i++) {
      total += nearest(x[i] * inverse);
      store_bytes(to.values + i * kLanes, nearest_ints(x[i] * inverse));
    }
    to.scale = scale;
    to.term = sum_of(total) * scale;
  }

  static INLINE void load_quads(const uint8_t* from, Bits (&halves)[2]) {
    Bits both = load_as<Bits>(from);
    halves[0] = both & 0x0f0f0f0fu;
    halves[1] = both >> 4 & 0x0f0f0f0fu;
  }

  static INLINE Ints add(Ints sums, Bits inputs, Bits weights) { return small_dot(sums, weights, inputs); }
  static INLINE Ints total(Ints sums) { return small_total(sums); }

  template <int Rows>
  __attribute__((noinline)) static void multiply(const Tile<Int4>& tile) { multiply_quantized<Int4, Rows>(tile); }

 private:
  struct Grid { Vec scale, least; };

  static INLINE Vec level(Vec w, Vec least, Vec inverse) { return nearest(clamp((w - least) * inverse, 0, 15)); }

  // Rounds to several grids around the group's range, fits a line to each rounding, and keeps the closest fit.
  static Grid fit(const Vec (&w)[kStep]) {
    Vec low = w[0], high = w[0], mean{};
    for (Vec values : w) {
      low = min(values, low);
      high = max(values, high);
      mean += values / float(kStep);
    }
    Vec width = (high - low) / 15.0f + kLeastScale, best_gain{};
    Grid best{width, low};
    for (float below : kInsets)
      for (float above : kInsets) {
        Vec least = low + below * width, inverse = 15 / (15 - below - above) / width, sum{}, squares{}, products{};
        for (Vec values : w) {
          Vec q = level(values, least, inverse);
          sum += q;
          squares = fma(q, q, squares);
          products = fma(q, values - mean, products);
        }
        Vec scale = products / (squares - sum * sum / float(kStep)), gain = scale * products;
        Ints better = gain > best_gain;
        best = {better ? scale : best.scale, better ? mean - scale * sum / float(kStep) : best.least};
        best_gain = better ? gain : best_gain;
      }
    return best;
  }

  static constexpr float kInsets[] = {-0.2f, 0.1f, 0.4f, 0.7f};  // INSETS in kernels/quantize.py
};

}  // namespace continuo
