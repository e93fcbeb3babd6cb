// Matrix products over packed weights, in any format: blocking, threads and ragged edges.
#pragma once

#include <vector>

#include "matrix.h"
#include "rows.h"
#include "simd.h"
#include "threads.h"

namespace continuo {

static int tune(const char* name, int value) { const char* set = getenv(name); return set ? atoi(set) : value; }
static int kBlockRows = tune("ROWS", 132);  // with kBlockRowBytes, keeps a block of activations in the L2 cache
static int kBlockRowBytes = tune("ROWBYTES", 3072);
static int kBlockWeightBytes = tune("WBYTES", 1 << 20);
static int kFewWeightBytes = tune("FEWBYTES", 16384);
static int kPrefetchBytes = tune("PREFETCH", 4096);
static int kMostGroup = tune("GROUP", 8);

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
      : piece_(piece), format_(piece.format), kernels_(rows <= format_.packed.most_rows ? format_.packed : format_.unpacked),
        x_(x), out_(out), out_stride_(out_stride), rows_(rows), tiles_(int(ceil_div(rows, kernels_.most_rows))),
        row_blocks_(int(ceil_div(rows, kBlockRows))), unpacks_(format_.unpack && &kernels_ == &format_.unpacked) {
    int most_steps = piece.steps;
    if (rows > 24) most_steps = std::min(kBlockRowBytes / format_.input_bytes, kBlockWeightBytes / kernels_.step_bytes);
    else if (unpacks_ || tiles_ > 1) most_steps = kFewWeightBytes / kernels_.step_bytes;
    block_steps_ = int(ceil_div(piece.steps, ceil_div(piece.steps, std::max(most_steps, 1))));
    // Deep products reload their activations for every chunk, which more panels then pay for.
    const bool is_deep = rows > 24 && piece.steps > block_steps_;
    group_ = is_deep ? std::clamp(piece.num_panels * row_blocks_ / (8 * threads), 1, kMostGroup) : 1;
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
        if (unpacks_) {
          thread_local Scratch scratch;
          char* unpacked = scratch.of<char>(int64_t{steps} * kernels_.step_bytes);
          format_.unpack(piece_.header(panel), weights, steps, unpacked);
          weights = unpacked;
        }
        for (int tile = first_tile; tile < end_tile; tile++, ahead.at += share) multiply(weights, tile, panel, step, steps, ahead);
      }
    }
  }

 private:
  // Tiles are of nearly equal height: 16 rows run as 8 and 8, not as 12 and a slow 4.
  int first_row(int tile) const { return int(int64_t{rows_} * tile / tiles_); }

  char* inputs_at(int tile, int step) const {
    const int64_t first = first_row(tile), height = first_row(tile + 1) - first;
    return inputs_ + (first * piece_.steps + step * height) * format_.input_bytes;
  }

  void multiply(const char* weights, int tile_index, int panel, int step, int steps, Lookahead ahead) const {
    const int row = first_row(tile_index), rows = first_row(tile_index + 1) - row, columns = piece_.columns(panel);
    float* out = out_ + row * out_stride_ + panel * kPanel;
    Tile tile{piece_.header(panel), weights, inputs_at(tile_index, step), steps, out, out_stride_, out, out_stride_, ahead};

    float ragged[kMostTileRows][kPanel];  // the last panel may be wider than what is left of the output
    if (columns < kPanel) {
      std::memset(ragged, 0, sizeof ragged);
      for (int r = 0; r < rows; r++) std::copy_n(out + r * out_stride_, columns, ragged[r]);
      tile.initial = tile.out = ragged[0];
      tile.initial_stride = tile.out_stride = kPanel;
    }
    if (step == 0) {
      tile.initial = piece_.bias + panel * kPanel;
      tile.initial_stride = 0;
    }
    kernels_.multiply[rows - 1](tile);
    if (columns < kPanel)
      for (int r = 0; r < rows; r++) std::copy_n(ragged[r], columns, out + r * out_stride_);
  }

  const Piece& piece_;
  const Format& format_;
  const Kernels& kernels_;
  const Activations x_;
  float* const out_;
  const int64_t out_stride_;
  const int rows_, tiles_, row_blocks_;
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
