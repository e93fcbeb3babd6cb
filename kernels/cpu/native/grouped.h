// Products of weights that share a scale in groups. Every format but the dense ones has this one kernel.
//
// A step is cut into spans and a span into groups. The activations are rounded with a scale for each span, so a span adds
//   the activations' scale * the sum over its groups of (scale * dot product + offset * the activations' sum)
// No activation's scale spans rows.
//
// A codec says how weights are stored. It has:
//   Shape                    the arithmetic, which several codecs may share
//   Weights, kHeaderBytes    one step of a panel, and what precedes the steps
//   levels(weights, ...)     a vector of the small numbers that the dot product takes
//   grid(header, weights)    the step's scales and offsets, as floats
//   kZero                    the level of a weight of zero
//   pack                     as `Format` has it
#pragma once

#include "dots.h"
#include "format.h"
#include "simd.h"

namespace continuo {

template <class D, int Step, int Span, int Group, bool HasOffsets>
struct Shape {
  using Dot = D;
  using Value = typename Dot::Value;
  static constexpr bool kHasOffsets = HasOffsets, kHasStarts = sizeof(Value) == 1 && !HasOffsets;
  static constexpr int kStep = Step, kSpan = Span, kGroup = Group, kGroups = Step / Group;
  static constexpr int kPerLane = 4 / sizeof(Value);
  // A run is what the kernel unrolls. Its vectors alternate between the two halves of the panel.
  static constexpr int kRunLength = std::min(8, Group / kPerLane), kRunVectors = 2 * kRunLength;
  static constexpr int kRunsPerGroup = Group / kPerLane / kRunLength, kRuns = kGroups * kRunsPerGroup;

  struct Grid { Vec values[1 + HasOffsets][kGroups][2]; };  // the scales, and then any offsets

  struct Inputs {
    Value values[Step];
    float scales[Step / Span];
    // With offsets, each group's sum. Otherwise where its dot product starts, which cancels the codec's kZero.
    std::conditional_t<HasOffsets, float, int32_t> terms[kGroups];
  };
};

// The codec that others are unpacked to, for tiles that are tall enough to pay for it.
template <class S>
struct Plain {
  using Shape = S;
  struct Weights {
    Bits levels[S::kRuns][S::kRunVectors];
    typename S::Grid grid;
  };

  static INLINE Bits levels(const Weights& from, int run, int vector) { return from.levels[run][vector]; }
  static INLINE const typename S::Grid& grid(const void*, const Weights& from) { return from.grid; }
};

// Leaves a tall tile's sums in memory, or gcc gives them the registers that the dot products need.
template <int Sets, int Rows>
INLINE void spill(Vec (&sums)[Rows][2]) {
  if (2 * Sets * Rows + 4 > kRegisters) __asm__ volatile("" : "+m"(sums));
}

template <class Codec>
struct GroupedTiles {
  using S = typename Codec::Shape;
  using Dot = typename S::Dot;
  using Inputs = typename S::Inputs;
  using Weights = typename Codec::Weights;
  static constexpr int kFetchesPerRun = ceil_div(sizeof(Weights), kCacheLine * S::kRuns), kFetches = kFetchesPerRun * S::kRuns;
  static constexpr int kGroupsPerSpan = S::kSpan / S::kGroup;

  template <int Rows>
  static void multiply(const Tile& tile) {
    Vec sums[Rows][2];
    tile.begin(sums);
    Lookahead ahead = tile.ahead;
    auto* x = static_cast<const Inputs*>(tile.inputs);
    for (auto *weights = static_cast<const Weights*>(tile.weights), *end = weights + tile.steps; weights < end; weights++, x += Rows) {
      const auto& grid = Codec::grid(tile.header, *weights);
#pragma GCC unroll 1
      for (int span = 0; span < S::kStep / S::kSpan; span++) {
        auto add_span = [&](int r, int half, Vec total) __attribute__((always_inline)) {
          sums[r][half] = fma(total, splat(x[r].scales[span]), sums[r][half]);
        };
        if constexpr (kGroupsPerSpan == 1) {
          spill<2>(sums);
          multiply_group<Rows>(*weights, x, span, ahead, [&](int r, int half, Vec dot) __attribute__((always_inline)) {
            add_span(r, half, with_offset(dot * grid.values[0][span][half], grid, x[r], span, half));
          });
        } else {
          Vec totals[Rows][2] = {};
          spill<3>(sums);
#pragma GCC unroll 1
          for (int group = span * kGroupsPerSpan; group < (span + 1) * kGroupsPerSpan; group++) {
            spill<2>(totals);
            multiply_group<Rows>(*weights, x, group, ahead, [&](int r, int half, Vec dot) __attribute__((always_inline)) {
              totals[r][half] = with_offset(fma(dot, grid.values[0][group][half], totals[r][half]), grid, x[r], group, half);
            });
          }
          spill<3>(sums);
          UNROLL for (int r = 0; r < Rows; r++)
            UNROLL for (int half = 0; half < 2; half++) add_span(r, half, totals[r][half]);
        }
      }
    }
    tile.end(sums);
  }

  static INLINE Vec with_offset(Vec total, const typename S::Grid& grid, const Inputs& x, int group, int half) {
    if constexpr (S::kHasOffsets) return fma(splat(x.terms[group]), grid.values[1][group][half], total);
    else return total;
  }

  static INLINE int32_t start(const Inputs& x, int group) { return S::kHasStarts ? int32_t(x.terms[group]) : 0; }

  template <int Rows, class Take>
  static INLINE void multiply_group(const Weights& weights, const Inputs* x, int group, Lookahead& ahead, Take take) {
    typename Dot::Sums dots[Rows][2];
    UNROLL for (int r = 0; r < Rows; r++) dots[r][0] = dots[r][1] = Dot::begin(start(x[r], group));
#pragma GCC unroll 1
    for (int run = group * S::kRunsPerGroup; run < (group + 1) * S::kRunsPerGroup; run++)
      UNROLL for (int i = 0; i < S::kRunLength; i++) {
        ahead.fetch<Rows>((i + 1) * kFetchesPerRun / S::kRunLength - i * kFetchesPerRun / S::kRunLength);
        const Bits halves[2] = {Codec::levels(weights, run, 2 * i), Codec::levels(weights, run, 2 * i + 1)};
        UNROLL for (int r = 0; r < Rows; r++) {
          Bits values = splat_bytes(x[r].values + (run * S::kRunLength + i) * S::kPerLane);
          UNROLL for (int half = 0; half < 2; half++) dots[r][half] = Dot::add(dots[r][half], halves[half], values);
        }
      }
    UNROLL for (int r = 0; r < Rows; r++)
      UNROLL for (int half = 0; half < 2; half++) take(r, half, Dot::total(dots[r][half], start(x[r], group)));
  }
};

// Rounds one span of activations. A value that is not finite spoils the scale: rounding must not hide it.
template <class S, int Zero>
INLINE void round_span(const float* x, int span, typename S::Inputs& to) {
  using Value = typename S::Value;
  Value* values = to.values + span * S::kSpan;
  float& scale = to.scales[span] = 1;
  if constexpr (std::is_same_v<Value, float>) {
    std::copy_n(x, S::kSpan, values);
  } else if constexpr (std::is_same_v<Value, BFloat>) {
    for (int i = 0; i < S::kSpan; i += kLanes) store_low((int16_t*)values + i, (Ints)nearest_bfloats(load(x + i)) >> 16);
  } else if constexpr (std::is_same_v<Value, int16_t>) {
    round_to(values, x, S::kSpan, scale = word_scale(x, S::kSpan, WordDot::kMostInput));
  } else if constexpr (std::is_same_v<Value, uint8_t>) {
    // The span's own range, from 0 to 255. The weights' offsets are their sums, and multiply where that range begins.
    static_assert(S::kSpan == S::kGroup && S::kHasOffsets);
    Vec low{}, high{};
    for (int i = 0; i < S::kSpan; i += kLanes) low = min(load(x + i), low);
    for (int i = 0; i < S::kSpan; i += kLanes) high = larger_magnitude(max(Vec{}, load(x + i)), high);
    const float least = min_of(low);
    scale = (largest_magnitude(high) - least) / 255 + kLeastScale;
    const float inverse = 1 / scale;
    constexpr int kShift = kFirstIsUnsigned ? 0 : 128;
    for (int i = 0; i < S::kSpan; i += kLanes) store_low((int8_t*)values + i, nearest_ints((load(x + i) - least) * inverse) - kShift);
    to.terms[span] = least * inverse + kShift;
  } else {
    scale = largest_magnitude(x, S::kSpan) / 127 + kLeastScale;
    const float inverse = 1 / scale;
    for (int first = 0; first < S::kSpan; first += S::kGroup) {
      Vec total{};
      UNROLL for (int i = first; i < first + S::kGroup; i += kLanes) {
        total += nearest(load(x + i) * inverse);
        store_low(values + i, nearest_ints(load(x + i) * inverse));
      }
      auto& term = to.terms[(span * S::kSpan + first) / S::kGroup];
      if constexpr (S::kHasOffsets) term = sum_of(total);
      else term = -Zero * int32_t(sum_of(total));
    }
  }
}

// Makes a `Format` of a codec.
template <class Codec>
struct Grouped {
  using S = typename Codec::Shape;
  using Weights = typename Codec::Weights;
  using Unpacked = typename Plain<S>::Weights;
  static constexpr int kTallRows = kRegisters == 16 ? 5 : sizeof(typename S::Value) == 1 || kLanes == 4 ? 6 : 12;

  // Packed tiles of every height take long to compile. They are for a format that is common, and cheap to unpack.
  template <bool HasEveryPackedTile = true>
  static constexpr Format format(const char* name, Extension needs = kNoExtension) {
    constexpr int kPackedRows = HasEveryPackedTile && kLanes > 4 ? kTallRows : 2;
    constexpr int kLeastUnpackedRows = kPackedRows == kTallRows ? 25 : kPackedRows + 1;
    return {name, needs, S::kStep, Codec::kHeaderBytes, sizeof(typename S::Inputs), kernels_of<GroupedTiles<Codec>, kPackedRows>(),
            kernels_of<GroupedTiles<Plain<S>>, kTallRows>(), kLeastUnpackedRows, Codec::pack, read, unpack, prepare};
  }

  // For a codec whose levels need no unpacking.
  static constexpr Format direct_format(const char* name) {
    constexpr Kernels kernels = kernels_of<GroupedTiles<Codec>, kTallRows>();
    return {name, kNoExtension, S::kStep, Codec::kHeaderBytes, sizeof(typename S::Inputs), kernels, kernels, 0, Codec::pack, read, nullptr, prepare};
  }

  __attribute__((noinline)) static void unpack(const void* header, const void* weights, int steps, void* to) {
    for (int step = 0; step < steps; step++) {
      const Weights& from = static_cast<const Weights*>(weights)[step];
      Unpacked& plain = static_cast<Unpacked*>(to)[step];
      plain.grid = Codec::grid(header, from);
#pragma GCC unroll 1
      for (int run = 0; run < S::kRuns; run++) {
        Bits levels[S::kRunVectors];
        UNROLL for (int i = 0; i < S::kRunVectors; i++) levels[i] = Codec::levels(from, run, i);
        UNROLL for (int i = 0; i < S::kRunVectors; i++) plain.levels[run][i] = levels[i];
      }
    }
  }

  static void read(const void* header, const void* weights, int column, float* to) {
    Unpacked plain;
    unpack(header, weights, 1, &plain);
    const int half = column / kLanes, lane = column % kLanes;
#pragma GCC unroll 1
    for (int k = 0; k < S::kStep; k++) {
      const int pair = k / S::kPerLane, group = k / S::kGroup;
      const Bits& levels = plain.levels[pair / S::kRunLength][pair % S::kRunLength * 2 + half];
      to[k] = plain.grid.values[0][group][half][lane] * level_at((const char*)&levels + 4 * lane, k % S::kPerLane);
      if constexpr (S::kHasOffsets && !std::is_same_v<typename S::Value, uint8_t>) to[k] += plain.grid.values[1][group][half][lane];
    }
  }

  static void prepare(const float* x, int steps, void* to, int stride) {
    for (int step = 0; step < steps; step++)
#pragma GCC unroll 1
      for (int span = 0; span < S::kStep / S::kSpan; span++, x += S::kSpan)
        round_span<S, Codec::kZero>(x, span, static_cast<typename S::Inputs*>(to)[step * stride]);
  }

 private:
  static INLINE float level_at(const char* lane, int index) {
    using Value = typename S::Value;
    if constexpr (sizeof(Value) == 1) return float(int8_t(lane[index] - Codec::kZero));
    else if constexpr (std::is_same_v<Value, int16_t>) return load_as<int16_t>(lane + 2 * index);
    else return widen(load_as<Value>(lane + sizeof(Value) * index));
  }
};

}  // namespace continuo
