// Weights of 2 to 8 bits, multiplied as integers with activations that are rounded to 8 bits.
#pragma once

#include <array>

#include "grouped.h"
#include "planes.h"
#include "scales.h"

namespace continuo {

// What codes stand for. A weight is scale * kUnit * (level - kZero), and no level is above kMost.
template <int Width, int Zero>
struct Uniform {
  static constexpr bool kTurnsSigned = Width == 8 && !kFullBytesAreUnsigned;
  static constexpr int kWidth = Width, kZero = kTurnsSigned ? 0 : Zero, kMost = (1 << Width) - 1;
  static constexpr float kUnit = 1;
  static INLINE Bits levels(Bits codes) { return kTurnsSigned ? codes ^ 0x80808080u : codes; }
};

struct E2M1 {
  static constexpr int kWidth = 4, kZero = 12, kMost = 24;
  static constexpr float kUnit = 0.5f;
  static constexpr int8_t kLevels[] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
  static INLINE Bits levels(Bits codes) { return look_up(kLevels, codes); }
};

struct Iq4 {
  static constexpr int kWidth = 4, kZero = kFullBytesAreUnsigned ? 128 : 0, kMost = 255;
  static constexpr float kUnit = 1;
  static constexpr std::array<int8_t, 16> kLevels = [] {
    std::array<int8_t, 16> levels = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};
    for (int8_t& level : levels) level = int8_t(level + kZero);
    return levels;
  }();
  static INLINE Bits levels(Bits codes) { return look_up(kLevels.data(), codes); }
};

template <class Levels, int Group>
using DotFor = std::conditional_t<(Levels::kMost > 128), FullByteDot,
                                  std::conditional_t<Group / 2 * Levels::kMost * 127 <= INT16_MAX, SmallByteDot, ByteDot>>;

// `Span` activations share a scale.
template <class Levels, class Scales, int Span = Scales::kGroup>
struct Quantized {
  static constexpr int kGroup = Scales::kGroup;
  using Shape = continuo::Shape<DotFor<Levels, kGroup>, Scales::kStep, Span, kGroup, Scales::kHasOffsets>;
  static constexpr int kHeaderBytes = Scales::Header::kBytes;
  static constexpr int kZero = Scales::kHasOffsets ? 0 : Levels::kZero;  // offsets take it in

  struct Weights {
    Scales scales;
    Planes<Levels::kWidth, Shape::kRunVectors> codes[Shape::kRuns];
  };

  static INLINE Bits levels(const Weights& from, int run, int vector) { return Levels::levels(from.codes[run].get(vector)); }

  static INLINE typename Shape::Grid grid(const void* header, const Weights& from) {
    typename Shape::Grid grid;
    from.scales.decode(header, grid.values);
    UNROLL for (int group = 0; group < Shape::kGroups; group++)
      UNROLL for (int half = 0; half < 2; half++) {
        Vec& scale = grid.values[0][group][half];
        if constexpr (Levels::kUnit != 1) scale *= Levels::kUnit;
        if constexpr (Scales::kHasOffsets && Levels::kZero != 0)
          grid.values[1][group][half] = fma(scale, splat(-Levels::kZero), grid.values[1][group][half]);
      }
    return grid;
  }

  static void pack(const PanelSource& source, void* panel) {
    Scales::Header::pack(source, panel);
    auto* to = reinterpret_cast<Weights*>(static_cast<char*>(panel) + kHeaderBytes);
    const int64_t stride = round_up(source.inputs, kGroup);
    const uint8_t* codes = source.codes + source.first_output * stride;
    for (int step = 0, k = 0; k < stride; step++, to++) {
      to->scales.pack(source, step);
      for (int run = 0; run < Shape::kRuns && k < stride; run++)
#pragma GCC unroll 1
        for (int i = 0; i < Shape::kRunLength; i++, k += 4) {
          uint32_t quads[kPanel] = {};
          for (int column = 0; column < source.columns; column++) quads[column] = load_as<uint32_t>(codes + column * stride + k);
          for (int half = 0; half < 2; half++) to->codes[run].set(2 * i + half, load_as<Bits>(quads + half * kLanes));
        }
    }
  }
};

}  // namespace continuo
