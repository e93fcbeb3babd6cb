// Tall tiles of words with fewer multiplications, by Winograd's inner product (1968):
//   x0 w0 + x1 w1 = (x0 + w1) (x1 + w0) - x0 x1 - w0 w1
// The last two terms depend on one side alone, and are computed once. AMD's cores have four vector pipes that add, and
// only two that multiply, so trading one dot product for two additions pays there. Integers make it exact.
#pragma once

#include "grouped.h"
#include "words.h"

#if defined(CONTINUO_VNNI)
namespace continuo {

struct WinogradTiles {
  using S = WordShape;
  // Of a run's eight pairs of inputs, these are joined with the next. The other two keep the multipliers busy.
  static constexpr bool is_joined(int pair) { return pair % S::kRunLength % 3 == 0; }

  struct Weights : Plain<S>::Weights { Ints starts[2]; };
  static constexpr int kFetchesPerTurn = 2, kFetches = S::kRuns * 5 * kFetchesPerTurn;

  // The same stored format, with these tall tiles.
  template <class Codec>
  static constexpr Format on(Format format) {
    format.least_unpacked_rows = 13;
    format.unpacked = kernels_of<WinogradTiles, 12>();
    format.unpack = unpack<Codec>;
    format.prepare = prepare;
    return format;
  }

  template <int Rows>
  static void multiply(const Tile& tile) {
    Vec sums[Rows][2];
    tile.begin(sums);
    Lookahead ahead = tile.ahead;
    auto* x = static_cast<const S::Inputs*>(tile.inputs);
    for (auto *weights = static_cast<const Weights*>(tile.weights), *end = weights + tile.steps; weights < end; weights++, x += Rows) {
      spill<3>(sums);
      Ints dots[Rows][2];
      UNROLL for (int r = 0; r < Rows; r++)
        UNROLL for (int half = 0; half < 2; half++) dots[r][half] = weights->starts[half] + x[r].terms[0];
#pragma GCC unroll 1
      for (int run = 0; run < S::kRuns; run++)
        UNROLL for (int pair = 0; pair < S::kRunLength; pair++) {
          if (pair > 0 && is_joined(pair - 1)) continue;
          ahead.fetch<Rows>(kFetchesPerTurn);
          if (is_joined(pair)) add_joined(dots, weights->levels[run] + 2 * pair, x, (run * S::kRunLength + pair) * 2);
          else add_plain(dots, weights->levels[run] + 2 * pair, x, (run * S::kRunLength + pair) * 2);
        }
      UNROLL for (int r = 0; r < Rows; r++)
        UNROLL for (int half = 0; half < 2; half++)
          sums[r][half] = fma(to_floats(dots[r][half]) * weights->grid.values[0][0][half], splat(x[r].scales[0]), sums[r][half]);
    }
    tile.end(sums);
  }

 private:
  // These two are volatile, since gcc would otherwise do the additions early and run out of registers.
  static INLINE Bits add(Bits a, Bits b) {
    Bits sum;
    __asm__ volatile("vpaddw %2, %1, %0" : "=v"(sum) : "v"(a), "v"(b));
    return sum;
  }
  static INLINE void dot(Ints& sums, Bits a, Bits b) { __asm__ volatile("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b)); }

  template <int Rows>
  static INLINE void add_joined(Ints (&dots)[Rows][2], const Bits* levels, const S::Inputs* x, int k) {
    const Bits w0[2] = {levels[0], levels[1]}, w1[2] = {levels[2], levels[3]};
    UNROLL for (int r = 0; r < Rows; r++) {
      const Bits x0 = splat_bytes(x[r].values + k), x1 = splat_bytes(x[r].values + k + 2);
      UNROLL for (int half = 0; half < 2; half++) dot(dots[r][half], add(x0, w1[half]), add(x1, w0[half]));
    }
  }

  template <int Rows>
  static INLINE void add_plain(Ints (&dots)[Rows][2], const Bits* levels, const S::Inputs* x, int k) {
    const Bits w[2] = {levels[0], levels[1]};
    UNROLL for (int r = 0; r < Rows; r++) {
      const Bits values = splat_bytes(x[r].values + k);
      UNROLL for (int half = 0; half < 2; half++) dot(dots[r][half], w[half], values);
    }
  }

  template <class Codec>
  static void unpack(const void* header, const void* weights, int steps, void* to) {
    for (int step = 0; step < steps; step++) {
      const auto& from = static_cast<const typename Codec::Weights*>(weights)[step];
      Weights& plain = static_cast<Weights*>(to)[step];
      plain.grid = Codec::grid(header, from);
      Ints products[2] = {};
      for (int run = 0; run < S::kRuns; run++) {
        Bits levels[S::kRunVectors];
        UNROLL for (int i = 0; i < S::kRunVectors; i++) levels[i] = Codec::levels(from, run, i);
        UNROLL for (int i = 0; i < S::kRunVectors; i++) {
          plain.levels[run][i] = levels[i];
          if (is_joined(i / 2)) products[i % 2] = word_dot(products[i % 2], levels[i], levels[i + 2]);
        }
      }
      for (int half = 0; half < 2; half++) plain.starts[half] = -products[half];
    }
  }

  static void prepare(const float* x, int steps, void* to, int stride) {
    for (int step = 0; step < steps; step++, x += S::kStep) {
      S::Inputs& inputs = static_cast<S::Inputs*>(to)[step * stride];
      round_span<S, 0>(x, 0, inputs);
      Ints products{};
      UNROLL for (int k = 0; k < S::kStep; k += 2 * kLanes) {
        const Bits pairs = load_words(inputs.values + k);
        products = word_dot(products, pairs, (Bits)_mm512_maskz_alignr_epi32(0x4949, (__m512i)pairs, (__m512i)pairs, 1));  // is_joined
      }
      inputs.terms[0] = -bit_cast<int32_t>(reduce((Vec)products, [](Vec a, Vec b) { return (Vec)((Ints)a + (Ints)b); }));
    }
  }
};

}  // namespace continuo
#endif
