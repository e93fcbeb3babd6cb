// What a matrix product's driver (matmul.h) and its weight formats (dense.h, compact.h, quantized.h) agree on.
//
// Weights are stored in panels of kPanel outputs, and a panel in steps of a few inputs. A format has:
//   kStep                    the inputs in a step
//   Weights, Inputs          one step of a panel, and of a row of activations
//   pack, read               to fill `Weights`, if the format can hold them, and to read a column back
//   Plain                    itself, or the format that its `unpack` gives
//   prepare                  to fill `Inputs`
//   multiply<Rows>           a tile
// Each output's sum stays in one vector lane and runs in input order, so a row's result has the same
// bits however rows are tiled, blocked or shared between threads.
#pragma once

#include "simd.h"

namespace continuo {

constexpr int kPanel = 2 * kLanes;
constexpr int kTileRows = kRegisters == 32 ? 12 : 5;

// Fetches weights that will be needed soon. Tiles that read the same panel each fetch a share of the next.
struct Lookahead {
  const char* at;
  int shares;

  // Call it for every `Bytes` of weights that are read, with `stride<Bytes>()`.
  template <int Bytes, int Rows>
  INLINE void fetch(int64_t stride) {
    // A tile this low is alone, and looks only a little ahead. A whole panel would crowd the L1 cache.
    constexpr int kLocality = 2 * Rows < kTileRows ? 3 : 2;
    for (int fetched = 0; fetched < Bytes; fetched += kCacheLine, at += stride) __builtin_prefetch(at, 0, kLocality);
  }

  template <int Bytes>
  INLINE int64_t stride() const { return (unsigned(std::min(Bytes, kCacheLine)) + shares - 1) / shares; }
};

// A few rows of activations times one panel.
template <class Format>
struct Tile {
  const typename Format::Weights* weights;
  const typename Format::Inputs* inputs;  // [steps][rows]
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

}  // namespace continuo
