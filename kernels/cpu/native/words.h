// 16-bit weights, multiplied as 16-bit integers. x86 does twice as many of those as of float32 products.
//
// 64 weights share a power-of-two scale, and so a weight changes only if it is tiny beside its neighbours. 64 activations
// keep 14 bits of their largest, which in real models is finer than float16. bfloat16 dot products are no faster.
#pragma once

#include "grouped.h"

namespace continuo {

using WordShape = Shape<WordDot, 64, 64, 64, false>;

struct Words {
  using Shape = WordShape;
  static constexpr int kHeaderBytes = 0, kZero = 0;

  struct Weights {
    Bits levels[Shape::kRuns][Shape::kRunVectors];
    BFloat scales[kPanel];
  };

  static INLINE Bits levels(const Weights& from, int run, int vector) { return from.levels[run][vector]; }

  template <class W>
  static INLINE Shape::Grid grid(const void*, const W& from) { return {{{{load(from.scales), load(from.scales + kLanes)}}}}; }

  static void pack(const PanelSource& source, void* panel) {
    for (int step = 0; step * Shape::kStep < source.inputs; step++) pack_step(source, step, static_cast<Weights*>(panel)[step]);
  }

  static void pack_step(const PanelSource& source, int step, Weights& to) {
    for (int column = 0; column < kPanel; column++) {
      float values[Shape::kStep];
      int16_t words[Shape::kStep];
      source.read(column, step * Shape::kStep, Shape::kStep, values);
      const float least = word_scale(values, Shape::kStep, WordDot::kMostWeight);
      const float scale = std::isfinite(least) ? bit_cast<float>((bit_cast<uint32_t>(least) + 0x7fffff) & 0x7f800000) : NAN;
      narrow(scale, to.scales + column);
      round_to(words, values, Shape::kStep, scale);
      char* lane = (char*)to.levels + 4 * column;
      for (int k = 0; k < Shape::kStep; k += 2, lane += 2 * sizeof(Bits)) std::memcpy(lane, words + k, 4);
    }
  }
};

#if defined(CONTINUO_AVX512)
// The same words for bfloat16 weights, in 12 bits each. Decoding is bound by memory, so it gets that much faster.
//
// Such a word has at most 8 significant bits, so it is 9 signed bits shifted by 0 to 7. That frees a nibble in each word,
// and three vectors' nibbles carry a fourth vector. With narrower vectors, unpacking would cost more than it saves.
struct Compact {
  using Shape = WordShape;
  static constexpr int kHeaderBytes = 0, kZero = 0;

  struct Weights {
    Shorts triples[Shape::kRuns][Shape::kRunVectors / 4][3];
    BFloat scales[kPanel];
  };

  static INLINE Bits levels(const Weights& from, int run, int vector) {
    const Shorts* triple = from.triples[run][vector / 4];
    if (vector % 4 < 3) return shifted(triple[vector % 4] & kDigits, triple[vector % 4] & 7);
    Shorts digits = (triple[0] << 9 & int16_t(0xf000)) | (triple[1] << 5 & 0x0f00) | (triple[2] << 1 & 0x0080);
    return shifted(digits, triple[2] >> 3 & 7);
  }

  static INLINE Shape::Grid grid(const void* header, const Weights& from) { return Words::grid(header, from); }

  static void pack(const PanelSource& source, void* panel) {
    auto* to = static_cast<Weights*>(panel);
    for (int step = 0; step * Shape::kStep < source.inputs; step++, to++) {
      Words::Weights plain;
      Words::pack_step(source, step, plain);
      std::copy_n(plain.scales, kPanel, to->scales);
      for (int run = 0; run < Shape::kRuns; run++)
        for (int first = 0; first < Shape::kRunVectors; first += 4) {
          const Bits* words = plain.levels[run] + first;
          const Shorts last = encoded(words[3]);
          Shorts* triple = to->triples[run][first / 4];
          triple[0] = encoded(words[0]) | (last >> 9 & 0x78);
          triple[1] = encoded(words[1]) | (last >> 5 & 0x78);
          triple[2] = encoded(words[2]) | (last >> 1 & 0x40) | (last & 7) << 3;
        }
    }
  }

 private:
  static constexpr int16_t kDigits = int16_t(0xff80);

  static INLINE Bits shifted(Shorts digits, Shorts right) { return (Bits)_mm512_srav_epi16((__m512i)digits, (__m512i)right); }

  // The digits in the top 9 bits, and how far right they belong in the lowest 3.
  static INLINE Shorts encoded(Bits words) {
    const Shorts values = (Shorts)words, magnitudes = values < 0 ? -values : values;
    Shorts right{};
    UNROLL for (int bit = 8; bit < 15; bit++) right -= magnitudes < int16_t(1 << bit);
    return (Shorts)_mm512_sllv_epi16((__m512i)values, (__m512i)right) | right;
  }
};
#endif

}  // namespace continuo
