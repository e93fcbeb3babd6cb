// The inputs of one step. `Batch` in kernels/ops.py explains each field.
#pragma once

#include <cstdint>
#include <vector>

namespace continuo {

constexpr int kBlockSize = 16;  // BLOCK_SIZE in configs/limits.py

struct StateSlots {
  int32_t read, writes[2];
};

// Consecutive tokens of one row.
struct TokenRun {
  int first, end;
};

struct Batch {
  const int32_t *token_rows, *positions, *query_starts, *sample_indices;
  int32_t* token_ids;
  const int32_t* block_tables;
  int64_t token_ids_stride, block_tables_stride;
  const StateSlots* state_slots;  // null for a model with no state

  // Drafts come as further sequences in the same row, and join its run.
  std::vector<TokenRun> runs(int sequences) const {
    std::vector<TokenRun> found;
    for (int s = 0; s < sequences; s++) {
      int first = query_starts[s];
      if (s == 0 || token_rows[first] != token_rows[first - 1]) found.push_back({first, first});
      found.back().end = query_starts[s + 1];
    }
    return found;
  }

  int32_t* sequence_of(int token) const { return token_ids + token_rows[token] * token_ids_stride; }
  const int32_t* blocks_of(int token) const { return block_tables + token_rows[token] * block_tables_stride; }
};

// How much of the batch's buffers a step fills.
struct Sizes {
  int tokens, sequences, samples;
};

}  // namespace continuo
