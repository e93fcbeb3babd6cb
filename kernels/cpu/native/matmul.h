// Matrix products over packed weights, in any format: blocking, threads and ragged edges.
#pragma once

#include "simd.h"
#include "threads.h"
#include "tile.h"

namespace continuo {

constexpr int kBlockRowBytes = 3072;  // with kBlockTiles, keeps a block of activations in the L2 cache
constexpr int kBlockTiles = 132 / kTileRows;
constexpr int kPrefetchBytes = 4096;

template <class Format>
struct Matrix {
  typename Format::Weights* panels;
  const float* bias;  // padded to whole panels; zeros where the model has none
  int outputs, inputs;

  int steps() const { return int(ceil_div(inputs, Format::kStep)); }
  int num_panels() const { return int(ceil_div(outputs, kPanel)); }
  int64_t bytes() const { return int64_t{num_panels()} * steps() * sizeof *panels; }
  typename Format::Weights* panel(int index) const { return panels + int64_t{index} * steps(); }

  // Reading rows from the packed layout spares a tied output head a second copy of the embeddings.
  void read_row(int output, float* out) const {
    const auto* weights = panel(output / kPanel);
    for (int k = 0; k < inputs; k += Format::kStep)
      Format::read(*weights++, output % kPanel, std::min(Format::kStep, inputs - k), out + k);
  }

  // `rows` points at each output's weights. Past the matrix's edges, panels hold zeros. False if they do not fit.
  template <class Stored>
  bool pack(ThreadPool& pool, const Stored* const* rows) const {
    using Source = typename Format::Source;
    std::atomic<bool> fits{true};
    pool.for_each(num_panels(), [&](int index) {
      for (int step = 0, k = 0; k < inputs && fits; step++, k += Format::kStep) {
        Source source[kPanel][Format::kStep] = {};
        for (int column = 0; column < std::min(kPanel, outputs - index * kPanel); column++)
          convert(rows[index * kPanel + column] + k, std::min(Format::kStep, inputs - k), source[column]);
        if (!Format::pack(source, panel(index)[step])) fits = false;
      }
    });
    return fits;
  }
};

// Where a product's activations come from: any `Vec at(row, column, count)`, which is zero past `count` lanes.
struct PlainRows {
  const float* x;
  int64_t width;

  INLINE Vec at(int row, int column, int count) const { return load_up_to(x + row * width + column, count); }
};

// out = x * transpose(matrix) + bias
template <class Format>
class Product {
  using Inputs = typename Format::Inputs;
  using Plain = typename Format::Plain;

 public:
  // `inputs` has room for `input_bytes`.
  Product(const Matrix<Format>& matrix, float* out, int rows, int threads, void* inputs)
      : matrix_(matrix), out_(out), rows_(rows), tiles_(int(ceil_div(rows, kTileRows))), steps_(matrix.steps()),
        row_blocks_(int(ceil_div(tiles_, kBlockTiles))), inputs_(static_cast<Inputs*>(inputs)) {
    // Deep products reload their activations for every chunk, which more panels then pay for.
    bool is_deep = tiles_ > 2 && steps_ > kBlockSteps;
    group_ = is_deep ? std::clamp(matrix.num_panels() * row_blocks_ / (8 * threads), 1, 8) : 1;
    groups_ = int(ceil_div(matrix.num_panels(), group_));
  }

  static int64_t input_bytes(const Matrix<Format>& matrix, int rows) {
    return round_up(int64_t{rows} * matrix.steps() * sizeof(Inputs), kCacheLine);
  }

  // Every tile is prepared, and then every chunk is multiplied.
  int tiles() const { return tiles_; }
  int chunks() const { return row_blocks_ * groups_; }

  void multiply_chunk(int chunk) const {
    int block = chunk / groups_, first_panel = chunk % groups_ * group_;
    multiply_block(tiles_ * block / row_blocks_, tiles_ * (block + 1) / row_blocks_, first_panel,
                   std::min(matrix_.num_panels(), first_panel + group_));
  }

  // Puts a tile's rows side by side, so the inner loop reads one stream at fixed offsets.
  template <class Rows>
  void prepare(const Rows& x, int tile) const {
    int first = first_row(tile), height = first_row(tile + 1) - first;
    for (int r = 0; r < height; r++)
      for (int step = 0, k = 0; step < steps_; step++) {
        Vec values[Format::kStep / kLanes];
        UNROLL for (Vec& value : values) {
          value = x.at(first + r, k, matrix_.inputs - k);
          k += kLanes;
        }
        Format::prepare(values, inputs_[int64_t{first} * steps_ + step * height + r]);
      }
  }

 private:
  static constexpr int kBlockSteps = kBlockRowBytes / sizeof(Inputs);

  // Tiles are of nearly equal height: 16 rows run as 8 and 8, not as 12 and a slow 4.
  int first_row(int tile) const { return int(int64_t{rows_} * tile / tiles_); }

  void multiply_block(int first_tile, int end_tile, int first_panel, int end_panel) const {
    int tiles = end_tile - first_tile;
    int block_steps = tiles > 2 ? int(ceil_div(steps_, ceil_div(steps_, kBlockSteps))) : steps_;
    for (int step = 0; step < steps_; step += block_steps) {
      int steps = std::min(block_steps, steps_ - step);
      for (int panel = first_panel; panel < end_panel; panel++) {
        // A lone tile is bound by memory and looks just ahead. Several share the next block's fetch.
        const auto* next = panel + 1 < end_panel  ? matrix_.panel(panel + 1) + step
                           : step + steps < steps_ ? matrix_.panel(first_panel) + step + steps
                                                   : matrix_.panel(end_panel);
        const char* ahead = tiles == 1 ? (const char*)(matrix_.panel(panel) + step) + kPrefetchBytes : (const char*)next;
        int64_t share = ceil_div(steps * sizeof *next, tiles);
        const auto* weights = matrix_.panel(panel) + step;
        const auto* plain = tiles > 2 ? unpacked(weights, steps) : nullptr;  // once, where enough tiles share it
        for (int tile = first_tile; tile < end_tile; tile++, ahead += share)
          if (plain) multiply<Plain>(plain, tile, panel, step, steps, {ahead, tiles});
          else multiply<Format>(weights, tile, panel, step, steps, {ahead, tiles});
      }
    }
  }

  static const typename Plain::Weights* unpacked(const typename Format::Weights* weights, int steps) {
    if constexpr (std::is_same_v<Format, Plain>) {
      return weights;
    } else {
      thread_local Scratch scratch;
      auto* plain = scratch.of<typename Plain::Weights>(steps);
      for (int step = 0; step < steps; step++) Format::unpack(weights[step], plain[step]);
      return plain;
    }
  }

  template <class F>
  void multiply(const typename F::Weights* weights, int tile_index, int panel, int step, int steps, Lookahead ahead) const {
    int row = first_row(tile_index), rows = first_row(tile_index + 1) - row;
    int64_t stride = matrix_.outputs;
    int columns = std::min(kPanel, matrix_.outputs - panel * kPanel);
    float* out = out_ + row * stride + panel * kPanel;
    const Inputs* inputs = inputs_ + int64_t{row} * steps_ + step * rows;
    Tile<F> tile{weights, inputs, steps, out, stride, out, stride, ahead};

    float ragged[kTileRows][kPanel];  // the last panel may be wider than what is left of the output
    if (columns < kPanel) {
      std::memset(ragged, 0, sizeof ragged);
      for (int r = 0; r < rows; r++) std::copy_n(out + r * stride, columns, ragged[r]);
      tile.initial = tile.out = ragged[0];
      tile.initial_stride = tile.out_stride = kPanel;
    }
    if (step == 0) {
      tile.initial = matrix_.bias + panel * kPanel;
      tile.initial_stride = 0;
    }
    with_constant<kTileRows>(rows, [&](auto height) { F::template multiply<height>(tile); });
    if (columns < kPanel)
      for (int r = 0; r < rows; r++) std::copy_n(ragged[r], columns, out + r * stride);
  }

  const Matrix<Format> matrix_;
  float* out_;
  int rows_, tiles_, steps_, row_blocks_, group_, groups_;
  Inputs* inputs_;
};

template <class Format, class Rows>
void multiply(ThreadPool& pool, Scratch& scratch, const Rows& x, int rows, const Matrix<Format>& matrix, float* out) {
  const Product product(matrix, out, rows, pool.size(), scratch.of<char>(Product<Format>::input_bytes(matrix, rows)));
  pool.for_each(product.tiles(), [&](int tile) { product.prepare(x, tile); });
  pool.for_each(product.chunks(), [&](int chunk) { product.multiply_chunk(chunk); });
}

}  // namespace continuo
