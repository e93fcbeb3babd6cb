// Tall tiles on Intel's AMX, which multiplies up to 16 rows of 64 bytes by 16 outputs in one instruction.
//
// Integer dot products are exact, so they have the bits of the vector kernels, and low tiles stay there. Sums of floats
// round in AMX's own way, so those formats use it for any number of rows.
#pragma once

#include "grouped.h"
#include "words.h"

#if defined(CONTINUO_EXTENSIONS)
namespace continuo {

// The registers, while it lives. torch may use them between our calls, so nothing is assumed of their state.
// gcc 12's intrinsics do not tell the optimiser which memory they touch, and so these are written out.
class Amx {
 public:
  // Registers 0 to 3 hold sums, 4 and 5 activations, and 6 and 7 weights. `depth` is a row of activations, in bytes.
  Amx(int rows, int depth) {
    struct alignas(kCacheLine) { uint8_t palette, start_row, reserved[14]; uint16_t row_bytes[16]; uint8_t rows[16]; } config{};
    config.palette = 1;
    for (int index = 0; index < 8; index++) {
      config.row_bytes[index] = uint16_t(index == 4 || index == 5 ? depth : sizeof(Vec));
      config.rows[index] = uint8_t(index < 6 ? rows : depth / 4);
    }
    __asm__ volatile("ldtilecfg (%0)" : : "r"(&config) : "memory");
  }

  ~Amx() { __asm__ volatile("tilerelease"); }

  template <int To>
  INLINE void zero() const { __asm__ volatile("tilezero %%tmm%c0" : : "i"(To)); }

  template <int To>
  INLINE void load(const void* from, int64_t stride) const {
    __asm__ volatile("tileloadd (%1,%2,1), %%tmm%c0" : : "i"(To), "r"(from), "r"(stride) : "memory");
  }

  template <int From>
  INLINE void store(void* to, int64_t stride) const {
    __asm__ volatile("tilestored %%tmm%c0, (%1,%2,1)" : : "i"(From), "r"(to), "r"(stride) : "memory");
  }

  // Both halves of a panel, whose vectors alternate.
  INLINE void load_weights(const Bits* from) const {
    load<6>(from, 2 * sizeof(Bits));
    load<7>(from + 1, 2 * sizeof(Bits));
  }

  // Adds the activations in register X, which are `Value`s, times the weights to registers Sums and Sums + 1.
  template <class Value, int Sums, int X>
  INLINE void add_products() const {
    add_product<Value, Sums, X, 6>();
    add_product<Value, Sums + 1, X, 7>();
  }

 private:
  template <class Value, int Sums, int X, int W>
  INLINE void add_product() const {
    if constexpr (std::is_same_v<Value, int8_t>) __asm__ volatile("tdpbsud %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Sums), "i"(X), "i"(W));
    else if constexpr (std::is_same_v<Value, uint8_t>) __asm__ volatile("tdpbusd %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Sums), "i"(X), "i"(W));
    else __asm__ volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Sums), "i"(X), "i"(W));
  }
};

// `GroupedTiles`, for a codec whose `Weights` have their levels as they are multiplied.
template <class Codec>
struct AmxGroupedTiles {
  using Vectors = GroupedTiles<Codec>;
  using S = typename Codec::Shape;
  using Value = typename S::Value;
  using Inputs = typename S::Inputs;
  using Weights = typename Codec::Weights;
  static constexpr int kFetches = ceil_div(sizeof(Weights), kCacheLine);

  template <int Rows>
  static void multiply(const Tile& tile) { multiply_rows(tile, Rows); }

 private:
  static constexpr int kDepth = std::min<int>(S::kGroup, kCacheLine / sizeof(Value));  // the inputs of one instruction
  // The dot products of this many steps are stored before any is read, since a store from AMX takes long to arrive.
  static constexpr int kStepsAtOnce = std::max(1, 8 / S::kGroups);
  using Dots = typename S::Dot::Sums[kMostTileRows][2];

  static __attribute__((noinline)) void multiply_rows(const Tile& tile, int rows) {
    const Amx amx(rows, kDepth * sizeof(Value));
    Lookahead ahead = tile.ahead;
    Vec sums[kMostTileRows][2];
    for (int r = 0; r < rows; r++) std::memcpy(sums[r], tile.initial + r * tile.initial_stride, sizeof sums[r]);
    for (int first = 0; first < tile.steps; first += kStepsAtOnce) {
      const int steps = std::min(kStepsAtOnce, tile.steps - first);
      const Weights* weights = static_cast<const Weights*>(tile.weights) + first;
      const Inputs* x = static_cast<const Inputs*>(tile.inputs) + first * rows;
      Dots dots[kStepsAtOnce * S::kGroups];
      for (int i = 0; i < steps * S::kGroups; i++) {
        const int step = i / S::kGroups;
        // Two pairs of registers take turns, so that one is filled while the other is stored.
        if (i % 2) multiply_group<2>(amx, weights[step], x + step * rows, i % S::kGroups, dots[i]);
        else multiply_group<0>(amx, weights[step], x + step * rows, i % S::kGroups, dots[i]);
      }
      for (int step = 0; step < steps; step++) {
        for (int i = 0; i < kFetches; i++) ahead.fetch<kMostTileRows>(1);
        const auto& grid = Codec::grid(tile.header, weights[step]);
        for (int r = 0; r < rows; r++)
          UNROLL for (int half = 0; half < 2; half++)
            sums[r][half] = add_step(sums[r][half], grid, x[step * rows + r], dots + step * S::kGroups, r, half);
      }
    }
    for (int r = 0; r < rows; r++) std::memcpy(tile.out + r * tile.out_stride, sums[r], sizeof sums[r]);
  }

  template <int Sums>
  static INLINE void multiply_group(const Amx& amx, const Weights& weights, const Inputs* x, int group, Dots& to) {
    amx.zero<Sums>();
    amx.zero<Sums + 1>();
    for (int k = group * S::kGroup; k < (group + 1) * S::kGroup; k += kDepth) {
      amx.load<4 + Sums / 2>(x->values + k, sizeof(Inputs));
      amx.load_weights(reinterpret_cast<const Bits*>(weights.levels) + k / S::kPerLane * 2);
      amx.add_products<Value, Sums, 4 + Sums / 2>();
    }
    amx.store<Sums>(&to[0][0], sizeof to[0]);
    amx.store<Sums + 1>(&to[0][1], sizeof to[0]);
  }

  // The arithmetic of `GroupedTiles::multiply`, in its order.
  static INLINE Vec add_step(Vec sum, const typename S::Grid& grid, const Inputs& x, const Dots* dots, int r, int half) {
    UNROLL for (int span = 0; span < S::kStep / S::kSpan; span++) {
      Vec total{};
      UNROLL for (int group = span * Vectors::kGroupsPerSpan; group < (span + 1) * Vectors::kGroupsPerSpan; group++) {
        const Vec dot = S::Dot::total(dots[group][r][half] + S::Dot::begin(Vectors::start(x, group)), 0), scale = grid.values[0][group][half];
        total = Vectors::with_offset(Vectors::kGroupsPerSpan == 1 ? dot * scale : fma(dot, scale, total), grid, x, group, half);
      }
      sum = fma(total, splat(x.scales[span]), sum);
    }
    return sum;
  }
};

// The same stored format, with its tall tiles on AMX.
template <class Codec, bool Unpacks = true>
constexpr Format on_amx(Format format) {
  using S = typename Codec::Shape;
  format.needs = kAmx;
  format.unpacked = kernels_of<AmxGroupedTiles<std::conditional_t<Unpacks, Plain<S>, Codec>>, kMostTileRows>();
  format.least_unpacked_rows = sizeof(typename S::Value) == 1 ? 8 : 0;
  return format;
}

// `Compact` weights as bfloat16 again. An activation is the sum of two bfloat16 values, which keeps 16 of its bits.
struct AmxCompact {
  static constexpr int kStep = WordShape::kStep, kDepth = kCacheLine / sizeof(BFloat);

  struct Weights { Bits pairs[kStep / 2][2]; };
  struct Inputs { int16_t high[kStep], low[kStep]; };
  static constexpr int kFetches = sizeof(Weights) / kCacheLine;

  static constexpr Format format(const char* name) {
    Format format = Grouped<Compact>::format(name, kAmx);
    format.input_bytes = sizeof(Inputs);
    format.least_unpacked_rows = 0;
    format.unpacked = kernels_of<AmxCompact, kMostTileRows>();
    format.unpack = unpack;
    format.prepare = prepare;
    return format;
  }

  template <int Rows>
  static void multiply(const Tile& tile) { multiply_rows(tile, Rows); }

 private:
  static __attribute__((noinline)) void multiply_rows(const Tile& tile, int rows) {
    const Amx amx(rows, kCacheLine);
    Lookahead ahead = tile.ahead;
    amx.load<0>(tile.initial, tile.initial_stride * sizeof(float));
    amx.load<1>(tile.initial + kLanes, tile.initial_stride * sizeof(float));
    auto* x = static_cast<const Inputs*>(tile.inputs);
    for (auto *weights = static_cast<const Weights*>(tile.weights), *end = weights + tile.steps; weights < end; weights++, x += rows)
      for (int k = 0; k < kStep; k += kDepth) {
        amx.load_weights(weights->pairs[k / 2]);
        amx.load<4>(x->high + k, sizeof(Inputs));
        amx.add_products<BFloat, 0, 4>();
        amx.load<5>(x->low + k, sizeof(Inputs));
        amx.add_products<BFloat, 0, 5>();
        for (int i = 0; i < kFetches * kDepth / kStep; i++) ahead.fetch<kMostTileRows>(1);
      }
    amx.store<0>(tile.out, tile.out_stride * sizeof(float));
    amx.store<1>(tile.out + kLanes, tile.out_stride * sizeof(float));
  }

  // A word has at most 8 significant bits and its scale is a power of two, so their product is a bfloat16.
  static void unpack(const void* header, const void* weights, int steps, void* to) {
    Bits* pairs = static_cast<Bits*>(to);
    for (auto *from = static_cast<const Compact::Weights*>(weights), *end = from + steps; from < end; from++) {
      const WordShape::Grid grid = Compact::grid(header, *from);
      for (int run = 0; run < WordShape::kRuns; run++)
        UNROLL for (int i = 0; i < WordShape::kRunVectors; i++) {
          const Bits words = Compact::levels(*from, run, i);
          const Vec scale = grid.values[0][0][i % 2];
          *pairs++ = (Bits)(to_floats((Ints)(words << 16) >> 16) * scale) >> 16 | (Bits)(to_floats((Ints)words >> 16) * scale);
        }
    }
  }

  static void prepare(const float* x, int steps, void* to, int stride) {
    for (int step = 0; step < steps; step++)
      for (int k = 0; k < kStep; k += kLanes, x += kLanes) {
        Inputs& inputs = static_cast<Inputs*>(to)[step * stride];
        const Bits high = nearest_bfloats(load(x)) & 0xffff0000u;
        store_low(inputs.high + k, (Ints)high >> 16);
        store_low(inputs.low + k, (Ints)nearest_bfloats(load(x) - (Vec)high) >> 16);
      }
  }
};

}  // namespace continuo
#endif
