// What a matrix product's driver (matmul.h) and its weight formats (formats.h) agree on.
//
// Weights are stored in panels of kPanel outputs. A panel has a header, which may be empty, and then steps of a few
// inputs. Each output's sum stays in one vector lane and runs in input order, so a row's result has the same bits
// however rows are tiled, blocked or shared between threads.
#pragma once

#include <atomic>

#include "simd.h"

namespace continuo {

constexpr int kPanel = 2 * kLanes;
constexpr int kMostTileRows = 16, kMostStep = 256;

// Instructions beyond those that the library is compiled for. EXTENSIONS in library.py has the same numbers.
enum Extension { kNoExtension, kBFloatDots, kAmx };

// Fetches weights that will be needed soon. Tiles that read the same weights each fetch a share of the next.
struct Lookahead {
  const char* at;
  int64_t stride;

  // A low tile is alone, and looks only a little ahead. What a tall one fetches would crowd the L1 cache.
  template <int Rows>
  INLINE void fetch(int times) {
    UNROLL for (int i = 0; i < times; i++, at += stride) __builtin_prefetch(at, 0, Rows <= 2 ? 3 : 2);
  }
};

// A few rows of activations times some steps of one panel.
struct Tile {
  const void* header;
  const void* weights;
  const void* inputs;  // [steps][rows]
  int steps;
  const float* initial;  // the bias, or the sums over earlier steps
  int64_t initial_stride;
  float* out;
  int64_t out_stride;
  Lookahead ahead;

  template <int Rows>
  INLINE void begin(Vec (&sums)[Rows][2]) const {
    UNROLL for (int r = 0; r < Rows; r++) {
      for (int column = 0; column < kPanel; column += kCacheLine / sizeof(float)) prefetch(out + r * out_stride + column);
      UNROLL for (int half = 0; half < 2; half++) sums[r][half] = load(initial + r * initial_stride + half * kLanes);
    }
  }

  template <int Rows>
  INLINE void end(const Vec (&sums)[Rows][2]) const {
    float* to = out;
    int64_t stride = out_stride;
    UNROLL for (int r = 0; r < Rows; r++)
      UNROLL for (int half = 0; half < 2; half++) store(to + r * stride + half * kLanes, sums[r][half]);
  }
};

// The weights to pack: floats, or else the arrays of `Quantized` in kernels/layouts.py.
struct Source {
  const void* const* rows;  // the address of each output's floats
  int32_t dtype;
  const float* importance;  // as `Unrounded` in kernels/quantize.py has it; may be null
  const uint8_t* codes;
  const void* scales;
  const void* offsets;
  const void* block_scales;
  const void* block_offsets;
};

// The outputs of a source that make one panel.
struct PanelSource : Source {
  int64_t first_output;
  int columns, inputs;
  std::atomic<bool>* fits;  // cleared by a format that cannot hold these weights

  // Reads `count` floats from input `k` on. Past the matrix's edges they are zeros.
  __attribute__((noinline)) void read(int column, int k, int count, float* to) const {
    const int stored = column < columns ? std::clamp(inputs - k, 0, count) : 0;
    auto widen_all = [&](auto* row) {
      int i = 0;
      for (; i + kLanes <= stored; i += kLanes) store(to + i, load(row + k + i));
      for (; i < stored; i++) to[i] = widen(row[k + i]);
    };
    std::fill(to + stored, to + count, 0.0f);
    if (!stored) return;
    const void* row = rows[first_output + column];
    if (dtype == kBFloat16) widen_all(static_cast<const BFloat*>(row));
    else if (dtype == kFloat16) widen_all(static_cast<const Half*>(row));
    else widen_all(static_cast<const float*>(row));
  }

  // An entry of an array that has one for every `span` inputs, or zero past the matrix's edges.
  template <class T>
  __attribute__((noinline)) T entry(const void* array, int span, int column, int index) const {
    const int count = int(ceil_div(inputs, span));
    return column < columns && index < count ? static_cast<const T*>(array)[(first_output + column) * count + index] : T{};
  }
};

// The tiles for one arrangement of weights.
struct Kernels {
  int step_bytes, fetches_per_step;
  int most_rows;
  void (*multiply[kMostTileRows])(const Tile&);  // by the number of rows, less one
};

struct Format {
  const char* name;
  Extension needs;
  int step;
  int header_bytes, input_bytes;  // of a panel, and of one step of a row of activations
  Kernels packed;                 // these read the stored weights
  Kernels unpacked;               // these read what `unpack` makes of them, or the same if it is null
  int least_unpacked_rows;        // a product with fewer rows is bound by memory, and uses `packed`

  void (*pack)(const PanelSource& source, void* panel);  // into zeros
  void (*read)(const void* header, const void* weights, int column, float* to);  // one step of one output
  void (*unpack)(const void* header, const void* weights, int steps, void* to);
  void (*prepare)(const float* x, int steps, void* to, int stride);  // whole steps of activations
};

// K has `Weights`, `kFetches` and `multiply<Rows>`.
template <class K, int... Row>
constexpr Kernels kernels_of(std::integer_sequence<int, Row...>) {
  return {sizeof(typename K::Weights), K::kFetches, sizeof...(Row), {K::template multiply<Row + 1>...}};
}

template <class K, int MostRows>
constexpr Kernels kernels_of() { return kernels_of<K>(std::make_integer_sequence<int, MostRows>{}); }

}  // namespace continuo
