// Matrix products over packed weights.
//
// Weights are stored in panels of kPanel output columns, one input index after another. Each
// output's sum stays in one vector lane and runs in input order, so a row's result has the same
// bits however rows are tiled, blocked or shared between threads.
#pragma once

#include "simd.h"
#include "threads.h"

namespace continuo {

constexpr int kPanel = 2 * kLanes;
constexpr int kTileRows = kRegisters == 32 ? 12 : 5;
constexpr int kDepthStep = 16;    // activations are interleaved, and weights padded, in runs this long
constexpr int kBlockDepth = 768;  // with kBlockTiles, keeps a block of activations in the L2 cache
constexpr int kBlockTiles = 132 / kTileRows;
constexpr int kPrefetchBytes = 2048;

template <class W>
struct Matrix {
  W* panels;
  const float* bias;  // padded to whole panels; zeros where the model has none
  int outputs, inputs;

  int depth() const { return int(round_up(inputs, kDepthStep)); }
  int num_panels() const { return int(ceil_div(outputs, kPanel)); }
  W* panel(int index) const { return panels + int64_t{index} * depth() * kPanel; }

  // The weights of one output, kPanel apart. In bf16, the two halves of a panel alternate, so one
  // shift and one mask widen them.
  W* column(int output) const {
    int lane = output % kPanel;
    if (std::is_same_v<W, BFloat>) lane = lane % kLanes * 2 + lane / kLanes;
    return panel(output / kPanel) + lane;
  }
};

// Copies `count` row-major outputs into zeroed panels, from output `first` on.
template <class W>
void pack(ThreadPool& pool, const Matrix<W>& matrix, const W* source, int first, int count) {
  int first_panel = first / kPanel;
  pool.for_each(ceil_div(first + count, kPanel) - first_panel, [&](int chunk) {
    int begin = std::max(first, (first_panel + chunk) * kPanel);
    int end = std::min(first + count, (first_panel + chunk + 1) * kPanel);
    constexpr int kRun = 128;  // what one pass writes stays in the L1 cache
    for (int start = 0; start < matrix.inputs; start += kRun)
      for (int output = begin; output < end; output++) {
        const W* from = source + int64_t{output - first} * matrix.inputs;
        W* to = matrix.column(output);
        for (int k = start, stop = std::min(matrix.inputs, start + kRun); k < stop; k++) to[k * kPanel] = from[k];
      }
  });
}

template <class W>
INLINE void load_panel_row(const W* from, Vec& low, Vec& high) {
  if constexpr (std::is_same_v<W, BFloat>) {
    Bits pairs = load_as<Bits>(from);
    low = (Vec)(pairs << 16);
    high = (Vec)(pairs & 0xffff0000u);
  } else {
    low = load(from);
    high = load(from + kLanes);
  }
}

struct Tile {
  const float* x;  // [depth / kDepthStep][rows][kDepthStep]
  int depth;
  const float* initial;  // the bias, or the sums over earlier depth blocks
  int64_t initial_stride;
  float* out;
  int64_t out_stride;
  const char* ahead;  // weights to prefetch, advancing by `ahead_step` bytes with each input
  int64_t ahead_step;
};

template <class W, int Rows>
__attribute__((noinline)) void multiply_tile(const Tile& tile, const W* weights) {
  Vec sums[Rows][2];
  UNROLL for (int r = 0; r < Rows; r++)
    UNROLL for (int half = 0; half < 2; half++)
      sums[r][half] = load(tile.initial + r * tile.initial_stride + half * kLanes);
  const char* ahead = tile.ahead;
  const int64_t ahead_step = tile.ahead_step;
  for (const float *x = tile.x, *end = x + tile.depth * Rows; x < end; x += Rows * kDepthStep) {
#pragma GCC unroll 4
    for (int k = 0; k < kDepthStep; k++, weights += kPanel, ahead += ahead_step) {
      prefetch(ahead);
      Vec low, high;
      load_panel_row(weights, low, high);
      UNROLL for (int r = 0; r < Rows; r++) {
        Vec value = splat(x[r * kDepthStep + k]);
        sums[r][0] = fma(value, low, sums[r][0]);
        sums[r][1] = fma(value, high, sums[r][1]);
      }
    }
  }
  UNROLL for (int r = 0; r < Rows; r++)
    UNROLL for (int half = 0; half < 2; half++) store(tile.out + r * tile.out_stride + half * kLanes, sums[r][half]);
}

// out = x * transpose(matrix) + bias
template <class W>
class Product {
 public:
  Product(const Matrix<W>& matrix, float* out, int rows, Scratch& scratch)
      : matrix_(matrix), out_(out), rows_(rows), tiles_(int(ceil_div(rows, kTileRows))), depth_(matrix.depth()),
        interleaved_(scratch.floats(int64_t{rows} * depth_)) {}

  void run(ThreadPool& pool, const float* x) const {
    pool.for_each(tiles_, [&](int tile) { interleave(x, tile); });
    int row_blocks = int(ceil_div(tiles_, kBlockTiles)), panels = matrix_.num_panels();
    // Deep products reload their activations for every chunk, which more panels then pay for.
    int group = tiles_ > 2 && depth_ > kBlockDepth ? std::clamp(panels * row_blocks / (8 * pool.size()), 1, 8) : 1;
    int groups = int(ceil_div(panels, group));
    pool.for_each(row_blocks * groups, [&](int chunk) {
      int block = chunk / groups, first_panel = chunk % groups * group;
      multiply_block(tiles_ * block / row_blocks, tiles_ * (block + 1) / row_blocks, first_panel,
                     std::min(panels, first_panel + group));
    });
  }

 private:
  // Tiles are of nearly equal height: 16 rows run as 8 and 8, not as 12 and a slow 4.
  int first_row(int tile) const { return int(int64_t{rows_} * tile / tiles_); }

  // Puts a tile's rows side by side, so the inner loop reads one stream at fixed offsets.
  void interleave(const float* x, int tile) const {
    int first = first_row(tile), end = first_row(tile + 1), inputs = matrix_.inputs;
    float* to = interleaved_ + int64_t{first} * depth_;
    for (int k = 0; k < depth_; k += kDepthStep)
      for (int row = first; row < end; row++)
        for (int i = k; i < k + kDepthStep; i += kLanes, to += kLanes)
          store(to, load_up_to(x + int64_t{row} * inputs + i, inputs - i));
  }

  void multiply_block(int first_tile, int end_tile, int first_panel, int end_panel) const {
    int tiles = end_tile - first_tile;
    int block_depth = tiles > 2 ? int(round_up(ceil_div(depth_, ceil_div(depth_, kBlockDepth)), kDepthStep)) : depth_;
    constexpr int kRowBytes = kPanel * sizeof(W);
    for (int k = 0; k < depth_; k += block_depth) {
      int depth = std::min(block_depth, depth_ - k);
      for (int panel = first_panel; panel < end_panel; panel++) {
        // A lone tile is bound by memory and looks just ahead. Several share the next block's fetch.
        const W* next = panel + 1 < end_panel ? matrix_.panel(panel + 1) + k * kPanel
                        : k + depth < depth_  ? matrix_.panel(first_panel) + (k + depth) * kPanel
                                              : matrix_.panel(end_panel);
        const char* ahead = tiles == 1 ? (const char*)(matrix_.panel(panel) + k * kPanel) + kPrefetchBytes
                                       : (const char*)next;
        int64_t step = ceil_div(kRowBytes, tiles);
        for (int tile = first_tile; tile < end_tile; tile++, ahead += step * depth)
          multiply(tile, panel, k, depth, ahead, step);
      }
    }
  }

  void multiply(int tile_index, int panel, int k, int depth, const char* ahead, int64_t ahead_step) const {
    int row = first_row(tile_index), rows = first_row(tile_index + 1) - row;
    int64_t stride = matrix_.outputs;
    int columns = std::min(kPanel, matrix_.outputs - panel * kPanel);
    float* out = out_ + row * stride + panel * kPanel;
    Tile tile{interleaved_ + int64_t{row} * depth_ + k * rows, depth, out, stride, out, stride, ahead, ahead_step};

    float ragged[kTileRows][kPanel];  // the last panel may be wider than what is left of the output
    if (columns < kPanel) {
      std::memset(ragged, 0, sizeof ragged);
      for (int r = 0; r < rows; r++) std::copy_n(out + r * stride, columns, ragged[r]);
      tile.initial = tile.out = ragged[0];
      tile.initial_stride = tile.out_stride = kPanel;
    }
    if (k == 0) {
      tile.initial = matrix_.bias + panel * kPanel;
      tile.initial_stride = 0;
    }
    const W* weights = matrix_.panel(panel) + k * kPanel;
    with_constant<kTileRows>(rows, [&](auto height) { multiply_tile<W, height>(tile, weights); });
    if (columns < kPanel)
      for (int r = 0; r < rows; r++) std::copy_n(ragged[r], columns, out + r * stride);
  }

  const Matrix<W>& matrix_;
  float* out_;
  int rows_, tiles_, depth_;
  float* interleaved_;
};

}  // namespace continuo
