// The inputs of one step. `Batch` in kernels/ops.py explains each field.
#pragma once

#include <cstdint>

namespace continuo {

constexpr int kBlockSize = 16;  // BLOCK_SIZE in configs/limits.py

struct Batch {
  const int32_t *token_rows, *positions, *query_starts, *sample_indices;
  int32_t* token_ids;
  const int32_t* block_tables;
  int64_t token_ids_stride, block_tables_stride;

  int32_t* sequence_of(int token) const { return token_ids + token_rows[token] * token_ids_stride; }
  const int32_t* blocks_of(int token) const { return block_tables + token_rows[token] * block_tables_stride; }
};

// How much of the batch's buffers a step fills.
struct Sizes {
  int tokens, sequences, samples;
};

}  // namespace continuo
