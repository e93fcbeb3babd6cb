// Matrix products over packed weights, in any format: blocking, threads and ragged edges.
#pragma once

#include <vector>

#include "matrix.h"
#include "rows.h"
#include "simd.h"
#include "threads.h"

namespace continuo {

// A block of activations stays in the L2 cache while it meets several panels.
constexpr int kBlockRows = 132, kBlockRowBytes = 4400, kMostPanelsPerChunk = 8;
constexpr int kBlockWeightBytes = 128 << 10;  // of one panel, as its tiles read it
constexpr int kPrefetchBytes = 4096;

// A product's activations: row r begins at x + stride * (r, or picks[r]). The activation is applied as they are read.
struct Activations {
  const float* x;
  int64_t stride;
  ActivationArgs activation{};
  const int* picks = nullptr;
};

// out = x * transpose(piece) + bias
class Product {
 public:
  Product(const Piece& piece, const Activations& x, int rows, float* out, int64_t out_stride, int threads)
      : piece_(piece), format_(piece.format), kernels_(rows < format_.least_unpacked_rows ? format_.packed : format_.unpacked),
        x_(x), out_(out), out_stride_(out_stride), rows_(rows), tiles_(int(ceil_div(rows, kernels_.most_rows))),
        least_height_(rows / tiles_), taller_tiles_(rows % tiles_), row_blocks_(int(ceil_div(rows, kBlockRows))), unpacks_(format_.unpack && &kernels_ == &format_.unpacked) {
    const int most_steps = std::min(kBlockRowBytes / format_.input_bytes, kBlockWeightBytes / kernels_.step_bytes);
    block_steps_ = tiles_ == 1 && !unpacks_ ? piece.steps : int(ceil_div(piece.steps, ceil_div(piece.steps, most_steps)));
    // Deep products reload their activations for every chunk, which more panels then pay for.
    const bool is_deep = rows > 2 * kMostTileRows && piece.steps > block_steps_;
    group_ = is_deep ? std::clamp(piece.num_panels * row_blocks_ / (8 * threads), 1, kMostPanelsPerChunk) : 1;
    groups_ = int(ceil_div(piece.num_panels, group_));
  }

  int64_t input_bytes() const { return round_up(int64_t{rows_} * piece_.steps * format_.input_bytes, kCacheLine); }
  void place_inputs(char* inputs) { inputs_ = inputs; }

  // Every tile is prepared, and then every chunk is multiplied.
  int node() const { return piece_.node; }
  int tiles() const { return tiles_; }
  int chunks() const { return row_blocks_ * groups_; }

  // Puts a tile's rows side by side, so the inner loop reads one stream at fixed offsets.
  void prepare(int tile) const {
    const int first = first_row(tile), height = first_row(tile + 1) - first, width = piece_.inputs;
    const bool is_plain = x_.activation.function == kIdentity && !x_.activation.is_gated;
    for (int r = 0; r < height; r++) {
      const ActivatedRows row{x_.x + (x_.picks ? x_.picks[first + r] : first + r) * x_.stride, width, x_.activation};
      for (int k = 0; k < width; k += kMostStep) {
        const int steps = int(ceil_div(std::min(kMostStep, width - k), format_.step));
        alignas(kCacheLine) float values[kMostStep];
        const bool is_in_place = is_plain && k + steps * format_.step <= width;
        for (int i = 0; !is_in_place && i < steps * format_.step; i += kLanes) store(values + i, row.at(0, k + i, width - k - i));
        format_.prepare(is_in_place ? row.x + k : values, steps, inputs_at(tile, k / format_.step) + r * format_.input_bytes, height);
      }
    }
  }

  void multiply_chunk(int chunk) const {
    const int block = chunk / groups_, first_panel = chunk % groups_ * group_;
    const int first_tile = tiles_ * block / row_blocks_, end_tile = tiles_ * (block + 1) / row_blocks_;
    const int end_panel = std::min(piece_.num_panels, first_panel + group_);
    const int block_rows = first_row(end_tile) - first_row(first_tile);
    thread_local Scratch sums_memory, unpacked_memory;
    float* const sums = sums_memory.of<float>(group_ * block_rows * kPanel);
    char* const unpacked = unpacks_ ? unpacked_memory.of<char>(int64_t{block_steps_} * kernels_.step_bytes) : nullptr;
    for (int step = 0; step < piece_.steps; step += block_steps_) {
      const int steps = std::min(block_steps_, piece_.steps - step);
      for (int panel = first_panel; panel < end_panel; panel++) {
        const char* weights = piece_.weights(panel, step);
        // A lone tile is bound by memory and looks just ahead. Several share the next block's fetch.
        const char* next = panel + 1 < end_panel         ? piece_.weights(panel + 1, step)
                           : step + steps < piece_.steps ? piece_.weights(first_panel, step + steps)
                                                         : piece_.header(end_panel);
        const int64_t share = ceil_div(int64_t{steps} * format_.packed.step_bytes, end_tile - first_tile);
        Lookahead ahead{tiles_ == 1 && !unpacks_ ? weights + kPrefetchBytes : next, ceil_div(share, steps * kernels_.fetches_per_step)};
        if (unpacks_) format_.unpack(piece_.header(panel), weights, steps, unpacked);
        for (int tile = first_tile; tile < end_tile; tile++, ahead.at += share) {
          float* own_sums = sums + ((panel - first_panel) * block_rows + first_row(tile) - first_row(first_tile)) * kPanel;
          multiply(unpacks_ ? unpacked : weights, tile, panel, step, steps, own_sums, ahead);
        }
      }
    }
  }

 private:
  // Tiles are of nearly equal height: 16 rows run as 8 and 8, not as 12 and a slow 4.
  int first_row(int tile) const { return tile * least_height_ + std::min(tile, taller_tiles_); }

  char* inputs_at(int tile, int step) const {
    const int64_t first = first_row(tile), height = first_row(tile + 1) - first;
    return inputs_ + (first * piece_.steps + step * height) * format_.input_bytes;
  }

  // Between blocks of steps the sums wait in `sums`. Rows of the output often lie a power of two apart, in one set of a cache.
  void multiply(const char* weights, int tile_index, int panel, int step, int steps, float* sums, Lookahead ahead) const {
    const int row = first_row(tile_index), rows = first_row(tile_index + 1) - row, columns = piece_.columns(panel);
    const bool is_last = step + steps == piece_.steps;
    float* out = out_ + row * out_stride_ + panel * kPanel;
    Tile tile{piece_.header(panel), weights, inputs_at(tile_index, step), steps, sums, kPanel, sums, kPanel, ahead};
    if (step == 0) {
      tile.initial = piece_.bias + panel * kPanel;
      tile.initial_stride = 0;
    }
    if (is_last && columns == kPanel) {
      tile.out = out;
      tile.out_stride = out_stride_;
    }
    kernels_.multiply[rows - 1](tile);
    if (is_last && columns < kPanel)  // the last panel may be wider than what is left of the output
      for (int r = 0; r < rows; r++) std::copy_n(sums + r * kPanel, columns, out + r * out_stride_);
  }

  const Piece& piece_;
  const Format& format_;
  const Kernels& kernels_;
  const Activations x_;
  float* const out_;
  const int64_t out_stride_;
  const int rows_, tiles_, least_height_, taller_tiles_, row_blocks_;
  const bool unpacks_;
  int block_steps_, group_, groups_;
  char* inputs_ = nullptr;
};

// Runs any number of products as one job, and keeps its working memory from one to the next.
class Multiplier {
 public:
  explicit Multiplier(ThreadPool& pool) : pool_(pool) {}

  void add(const Matrix& matrix, const Activations& x, int rows, float* out, int64_t out_stride) {
    if (!rows) return;
    for (const Piece& piece : matrix.pieces) products_.emplace_back(piece, x, rows, out + piece.first_output, out_stride, pool_.size());
  }

  void run() {
    int64_t bytes = 0;
    for (const Product& product : products_) bytes += product.input_bytes();
    char* inputs = inputs_.of<char>(bytes);
    for (Product& product : products_) product.place_inputs(std::exchange(inputs, inputs + product.input_bytes()));
    // Threads own consecutive runs of a job, and those of one node are neighbours. So each meets its own node's weights.
    in_order_.clear();
    for (int node = 0; in_order_.size() < products_.size(); node++)
      for (const Product& product : products_)
        if (product.node() == node) in_order_.push_back(&product);
    for_each(&Product::tiles, &Product::prepare);
    for_each(&Product::chunks, &Product::multiply_chunk);
    products_.clear();
  }

 private:
  void for_each(int (Product::*count)() const, void (Product::*work)(int) const) {
    starts_.assign(1, 0);
    for (const Product* product : in_order_) starts_.push_back(starts_.back() + (product->*count)());
    pool_.for_each(starts_.back(), [&](int index) {
      const auto start = std::upper_bound(starts_.begin(), starts_.end(), index) - 1;
      (in_order_[start - starts_.begin()]->*work)(index - *start);
    });
  }

  ThreadPool& pool_;
  std::vector<Product> products_;
  std::vector<const Product*> in_order_;
  std::vector<int> starts_;
  Scratch inputs_;
};

}  // namespace continuo
