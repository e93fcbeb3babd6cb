// The formats that --quantization makes from floats. kernels/quantize.py rounds in the same way.
#pragma once

#include <vector>

#include "grouped.h"
#include "quantized.h"
#include "threads.h"

namespace continuo {

// Reads `Count` inputs of half a panel, with one output in each lane.
template <int Count>
void read_transposed(const PanelSource& source, int half, int first, Vec* to) {
  for (int lane = 0; lane < kLanes; lane++) {
    float values[Count];
    source.read(half * kLanes + lane, first, Count, values);
    for (int k = 0; k < Count; k++) to[k][lane] = values[k];
  }
}

// weight = scale * (-127 to 127). Activations span their own range, so the offsets are the sums of the weights.
struct Int8 {
  using Shape = continuo::Shape<SwappedByteDot, 64, 64, 64, true>;
  static constexpr int kHeaderBytes = 0, kZero = 0;

  struct Weights {
    Half scales[kPanel];
    int16_t sums[kPanel];
    Bits levels[Shape::kRuns * Shape::kRunVectors];
  };

  static INLINE Bits levels(const Weights& from, int run, int vector) { return from.levels[run * Shape::kRunVectors + vector]; }

  static INLINE Shape::Grid grid(const void*, const Weights& from) {
    const Bits sums = load_words(from.sums);  // the two halves alternate
    const Vec low = load(from.scales), high = load(from.scales + kLanes);
    return {{{{low, high}}, {{to_floats((Ints)(sums << 16) >> 16) * low, to_floats((Ints)sums >> 16) * high}}}};
  }

  static void pack(const PanelSource& source, void* panel) {
    auto* to = static_cast<Weights*>(panel);
    for (int first = 0; first < source.inputs; first += Shape::kStep, to++)
      for (int half = 0; half < 2; half++) {
        Vec w[Shape::kStep], largest{}, total{};
        read_transposed<Shape::kStep>(source, half, first, w);
        for (int k = 0; k < Shape::kStep; k += 2) {
          largest = larger_magnitude(larger_magnitude(w[k], w[k + 1]), largest);
          // A pair that sums to at most 128 cannot overflow 16 bits. It costs half a bit of precision.
          if (kPairsSaturate) largest = larger_magnitude(w[k] + w[k + 1], largest);
        }
        const Vec scale = largest / 127.0f * (1 + 0x1p-10f) + 0x1p-24f;  // in 16 bits it must not shrink or become zero
        for (int lane = 0; lane < kLanes; lane++) narrow(scale[lane], to->scales + half * kLanes + lane);
        const Vec inverse = 1.0f / load(to->scales + half * kLanes);
        for (int k = 0; k < Shape::kStep; k++) {
          Vec level = nearest(clamp(w[k] * inverse, -127, 127));
          total += level;
          to->levels[k / 4 * 2 + half] |= ((Bits)to_ints(level) & 0xff) << k % 4 * 8;
        }
        for (int lane = 0; lane < kLanes; lane++) to->sums[2 * lane + half] = int16_t(total[lane]);
      }
  }
};

// 4, 5 or 6 bits, on a grid that is searched for each group.
template <int Width>
struct Fitted : Quantized<Uniform<Width, 1 << (Width - 1)>, SmallScales<64, 32, 8, kRowBlock, Unsigned, Signed<8>>> {
  using Weights = typename Fitted::Quantized::Weights;
  static constexpr int kSize = 32, kMiddle = 1 << (Width - 1), kMost = 2 * kMiddle - 1;

  static void pack(const PanelSource& source, void* panel) {
    thread_local Scratch weights_memory, grids_memory;
    const int groups = int(ceil_div(source.inputs, kSize));
    Vec* w = weights_memory.of<Vec>(groups * kSize);
    Line* lines = grids_memory.of<Line>(groups);
    auto* steps = reinterpret_cast<Weights*>(static_cast<char*>(panel) + Fitted::kHeaderBytes);
    for (int half = 0; half < 2; half++) {
      Vec row_scale{}, row_offset{};
      for (int group = 0; group < groups; group++) {
        float shares[kSize];
        read_shares(source, group, shares);
        read_transposed<kSize>(source, half, group * kSize, w + group * kSize);
        lines[group] = search(w + group * kSize, shares);
        row_scale = larger_magnitude(lines[group].step, row_scale);
        row_offset = larger_magnitude(lines[group].centre, row_offset);
      }
      row_scale = row_scale / 255.0f + kLeastScale;
      row_offset = row_offset / 127.0f + kLeastScale;
      store(static_cast<float*>(panel) + half * kLanes, row_scale);
      store(static_cast<float*>(panel) + kPanel + half * kLanes, row_offset);
      for (int group = 0; group < groups; group++) {
        const Vec scale = clamp(nearest(lines[group].step / row_scale), 1, 255);
        const Vec offset = clamp(nearest(lines[group].centre / row_offset), -127, 127);
        Weights& to = steps[group / 2];
        const int place = (group % 2 * 2 + half) * 8;
        to.scales.bytes.set(0, (Bits)to_ints(scale) << place);
        to.scales.bytes.set(1, (Bits)(to_ints(offset) + Signed<8>::kBias) << place);
        const Vec step = scale * row_scale, least = offset * row_offset - float(kMiddle) * step, inverse = 1.0f / step;
        for (int k = 0; k < kSize; k++)
          to.codes[group % 2].set(k / 4 * 2 + half, (Bits)to_ints(code(w[group * kSize + k], least, inverse)) << k % 4 * 8);
      }
    }
  }

 private:
  // These two are INSETS and LEAST_IMPORTANCE in kernels/quantize.py.
  static constexpr float kInsets[] = {-0.2f, 0.1f, 0.4f, 0.7f};
  static constexpr float kLeastImportance = 0.1f;

  struct Line { Vec step, centre; };  // the centre is the value of the code kMiddle

  static INLINE Vec code(Vec w, Vec least, Vec inverse) { return nearest(clamp((w - least) * inverse, 0, kMost)); }

  // How much each input's error counts. The shares add up to 1.
  static void read_shares(const PanelSource& source, int group, float (&shares)[kSize]) {
    float mean = 0, total = 0;
    for (int k = 0, input = group * kSize; k < kSize; k++, input++)
      mean += (shares[k] = input >= source.inputs ? 0 : source.importance ? source.importance[input] : 1) / kSize;
    for (float& share : shares) total += share = share / (mean + kLeastScale) + kLeastImportance;
    for (float& share : shares) share /= total;
  }

  // Rounds to several grids around the group's range, fits a line to each rounding, and keeps the closest fit.
  static Line search(const Vec* w, const float (&shares)[kSize]) {
    Vec low = w[0], high = w[0], mean{}, deviations[kSize];
    for (int k = 0; k < kSize; k++) {
      low = min(w[k], low);
      high = max(w[k], high);
      mean = fma(splat(shares[k]), w[k], mean);
    }
    for (int k = 0; k < kSize; k++) deviations[k] = w[k] - mean;
    const Vec width = (high - low) / float(kMost) + kLeastScale;
    Line best{width, low + float(kMiddle) * width + 0 * mean};  // the mean is NaN if a weight is
    Vec best_gain{};
    for (float below : kInsets)
      for (float above : kInsets) {
        const Vec least = low + below * width, inverse = kMost / (kMost - below - above) / width;
        Vec middle{}, squares{}, products{};
        for (int k = 0; k < kSize; k++) {
          const Vec level = code(w[k], least, inverse) - float(kMiddle), share = level * shares[k];
          middle += share;
          squares = fma(share, level, squares);
          products = fma(share, deviations[k], products);
        }
        const Vec variance = squares - middle * middle, slope = products / variance, gain = slope * products;
        const Ints better = gain > best_gain && variance > 0.01f;  // equal codes leave only rounding errors
        best = {better ? slope : best.step, better ? mean - slope * middle : best.centre};
        best_gain = better ? gain : best_gain;
      }
    return best;
  }
};

}  // namespace continuo
