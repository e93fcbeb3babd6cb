// Mixtures of experts, and of adapters. `grouped_mlp` in kernels/ops.py defines them.
//
// The (token, choice) pairs are sorted by expert, and all the chosen experts' products run as one job. A row of a
// product has the same bits in any batch, and a token's results are added in the order of its choices.
#pragma once

#include <vector>

#include "formats.h"
#include "routing.h"
#include "rows.h"
#include "threads.h"

namespace continuo {

// Without `second`, the output is the first products' rows, in sorted order. Without `first`, the input is.
struct GroupedMlp {
  std::vector<MatrixArgs> first, second;
  int choices_per_row;
  ActivationArgs activation;
  bool adds;
};

// Runs a GroupedMlp, and keeps its working memory from one call to the next.
class GroupedMlpRunner {
 public:
  // `linear_by_head`: head h of each row is a row of its own, which chooses matrix h.
  void run_by_head(ThreadPool& pool, const std::vector<MatrixArgs>& matrices, const float* x, int rows, float* out) {
    const int heads = int(matrices.size());
    const int64_t inputs = matrices[0].inputs, outputs = matrices[0].outputs;
    starts_.resize(heads + 1);
    for (int head = 0; head <= heads; head++) starts_[head] = head * rows;
    float* results = results_.of<float>(starts_.back() * outputs);
    multiply_all(pool, matrices, results, [&](int first) { return PlainRows{x + first / rows * inputs, heads * inputs}; });
    pool.for_rows(rows, heads * outputs, [&](int64_t row) {
      for (int head = 0; head < heads; head++)
        std::copy_n(results + (starts_[head] + row) * outputs, outputs, out + (row * heads + head) * outputs);
    });
  }

  void run(ThreadPool& pool, const GroupedMlp& mlp, const float* x, const Choice* choices, int rows, float* out) {
    const int count = mlp.choices_per_row;
    sort_pairs(choices, rows, count, int(std::max(mlp.first.size(), mlp.second.size())));
    if (!mlp.first.empty()) {
      const int64_t inputs = mlp.first[0].inputs, middle = mlp.first[0].outputs;
      float* hidden = mlp.second.empty() ? out : hidden_.of<float>(starts_.back() * middle);
      multiply_all(pool, mlp.first, hidden, [&](int first) { return GatheredRows{x, inputs, &tokens_[first]}; });
      x = hidden;
    }
    if (mlp.second.empty()) return;
    const int64_t inner = mlp.second[0].inputs, width = mlp.second[0].outputs;
    float* results = results_.of<float>(starts_.back() * width);
    multiply_all(pool, mlp.second, results, [&](int first) {
      return ActivatedRows{x + (first * inner << mlp.activation.is_gated), inner, mlp.activation};
    });
    pool.for_rows(rows, width * count, [&](int64_t row) {
      float* sums = out + row * width;
      if (!mlp.adds) std::fill_n(sums, width, 0.0f);
      for (int64_t pair = row * count; pair < (row + 1) * count; pair++)
        for (int i = 0; choices[pair].weight != 0 && i < width; i += kLanes) {
          int left = int(width - i);
          Vec result = load_up_to(results + places_[pair] * width + i, left);
          store_up_to(sums + i, fma(splat(choices[pair].weight), result, load_up_to(sums + i, left)), left);
        }
    });
  }

 private:
  struct GatheredRows {
    const float* x;
    int64_t width;
    const int* tokens;

    INLINE Vec at(int row, int column, int count) const { return load_up_to(x + tokens[row] * width + column, count); }
  };

  // Where a chosen expert's part of a job begins.
  struct Share { int expert, tile, chunk; int64_t input_byte; };

  void sort_pairs(const Choice* choices, int rows, int count, int experts) {
    starts_.assign(experts + 1, 0);
    for (int pair = 0; pair < rows * count; pair++) starts_[int(choices[pair].expert) + 1] += choices[pair].weight != 0;
    for (int expert = 0; expert < experts; expert++) starts_[expert + 1] += starts_[expert];
    next_ = starts_;
    places_.resize(rows * count);
    tokens_.resize(rows * count);
    for (int pair = 0; pair < rows * count; pair++)
      if (choices[pair].weight != 0) tokens_[places_[pair] = next_[int(choices[pair].expert)]++] = pair / count;
  }

  template <class RowsFrom>
  void multiply_all(ThreadPool& pool, const std::vector<MatrixArgs>& matrices, float* out, RowsFrom rows_from) {
    auto with_product = [&](int expert, char* inputs, auto body) {
      int first = starts_[expert], rows = starts_[expert + 1] - first;
      with_type(matrices[expert], [&](auto matrix) {
        Product product(matrix, out + int64_t{first} * matrix.outputs, rows, pool.size(), inputs);
        body(product, product.input_bytes(matrix, rows));
      });
    };
    Share end{};
    shares_.clear();
    for (; end.expert < int(matrices.size()); end.expert++)
      if (starts_[end.expert + 1] > starts_[end.expert])
        with_product(end.expert, nullptr, [&](const auto& product, int64_t bytes) {
          shares_.push_back(end);
          end = {end.expert, end.tile + product.tiles(), end.chunk + product.chunks(), end.input_byte + bytes};
        });
    char* inputs = inputs_.of<char>(end.input_byte);
    auto for_each = [&](int Share::*first, auto body) {
      pool.for_each(end.*first, [&](int index) {
        const Share& share = std::partition_point(shares_.begin(), shares_.end(), [&](auto& s) { return s.*first <= index; })[-1];
        with_product(share.expert, inputs + share.input_byte,
                     [&](const auto& product, int64_t) { body(product, share.expert, index - share.*first); });
      });
    };
    for_each(&Share::tile, [&](const auto& product, int expert, int tile) { product.prepare(rows_from(starts_[expert]), tile); });
    for_each(&Share::chunk, [&](const auto& product, int, int chunk) { product.multiply_chunk(chunk); });
  }

  std::vector<int> starts_, next_;  // by expert, in the sorted pairs
  std::vector<int> places_, tokens_;  // each pair's place once sorted, and each place's token
  std::vector<Share> shares_;
  Scratch inputs_, hidden_, results_;
};

}  // namespace continuo
