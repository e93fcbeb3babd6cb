// FP8 weights (E4M3), with a float32 scale for each group. Each is widened exactly: to bfloat16 where the processor has
// such dot products, and otherwise to float32.
#pragma once

#include "grouped.h"
#include "scales.h"

namespace continuo {

template <class Dot, int Group>
struct Fp8 {
  using Shape = continuo::Shape<Dot, Group, Group, Group, false>;
  static constexpr int kHeaderBytes = 0, kZero = 0, kPerLane = Shape::kPerLane;

  struct Weights {
    FloatScales<float, Group, Group, 1> scales;
    int8_t codes[Shape::kRuns][Shape::kRunLength][kPanel * kPerLane];
  };

  static INLINE Bits levels(const Weights& from, int run, int vector) {
    const int8_t* codes = from.codes[run][vector / 2];
#if defined(CONTINUO_EXTENSIONS)
    if constexpr (kPerLane == 2) return as_bfloats((Shorts)load_words(codes + vector % 2 * 2 * kLanes));
#endif
    // Moved into a Half, subnormals and all, a code is 256 times too small.
    Half halves[kPanel];
    store_as(halves, (Shorts)load_words(codes) << 7 & int16_t(0xbf80));
    return (Bits)load(halves + vector % 2 * kLanes);
  }

  static INLINE typename Shape::Grid grid(const void* header, const Weights& from) {
    typename Shape::Grid grid;
    from.scales.decode(header, grid.values);
    if (kPerLane == 1)
      for (Vec& scale : grid.values[0][0]) scale *= 256;
    return grid;
  }

  static void pack(const PanelSource& source, void* panel) {
    const int64_t stride = round_up(source.inputs, Group);
    auto* to = static_cast<Weights*>(panel);
    for (int step = 0; step < stride / Group; step++, to++) {
      to->scales.pack(source, step);
      for (int column = 0; column < source.columns; column++) {
        const uint8_t* codes = source.codes + (source.first_output + column) * stride + step * Group;
        for (int k = 0; k < Group; k += kPerLane) std::memcpy((int8_t*)to->codes + k * kPanel + column * kPerLane, codes + k, kPerLane);
      }
    }
  }

#if defined(CONTINUO_EXTENSIONS)
  static INLINE Bits as_bfloats(Shorts codes) {
    const Shorts subnormals = {0, 0x3b00, 0x3b80, 0x3bc0, 0x3c00, 0x3c20, 0x3c40, 0x3c60};
    const Shorts as_normal = (codes << 4 & int16_t(0x7f0)) + int16_t(120 << 7);
    const __mmask32 is_subnormal = _mm512_testn_epi16_mask((__m512i)codes, _mm512_set1_epi16(0x78));
    const Shorts magnitudes = (Shorts)_mm512_mask_permutexvar_epi16((__m512i)as_normal, is_subnormal, (__m512i)codes, (__m512i)subnormals);
    return (Bits)(magnitudes | (codes >> 15 << 15));
  }
#endif
};

}  // namespace continuo
