// Convolutions and recurrences. `convolve` and `recur` in kernels/ops.py define them.
//
// A thread copies its part of a state, takes a row's tokens through it one at a time, and stores it in the slots that
// the batch names. Prompts, outputs and drafts all take this one path, so chunking changes no bit.
#pragma once

#include "batch.h"
#include "rows.h"
#include "simd.h"
#include "threads.h"

namespace continuo {

// The same columns of each row of every slot's state, and a working copy of them that is padded with zeros.
template <int Width>
struct StateStrip {
  float* in_first_slot;
  int64_t slot_size, stride;
  int rows, columns;
  float* copy;  // [rows][Width]

  void load_from(int slot) const {
    if (slot < 0 || columns < Width) std::fill_n(copy, rows * Width, 0.0f);
    if (slot < 0) return;
    for (int row = 0; row < rows; row++) move(in_first_slot + slot * slot_size + row * stride, copy + row * Width);
  }

  void store_to(const StateSlots& slots) const {
    for (int slot : slots.writes)
      for (int row = 0; slot >= 0 && row < rows; row++) move(copy + row * Width, in_first_slot + slot * slot_size + row * stride);
  }

  INLINE void move(const float* from, float* to) const {
    if (columns < Width) std::copy_n(from, columns, to);
    else UNROLL for (int i = 0; i < Width; i += kLanes) store(to + i, load(from + i));
  }
};

struct ConvolveArgs {
  const float* x;
  const float* weights;
  const float* bias;  // may be null
  int32_t taps, width, function;
  float* states;
  Batch batch;
  float* out;
};

// Row i of a state holds the newest input whose position is i, modulo the taps.
inline void convolve(ThreadPool& pool, const ConvolveArgs& a, int sequences) {
  constexpr int kWidth = 256;
  const std::vector<TokenRun> runs = a.batch.runs(sequences);
  const int strips = int(ceil_div(a.width, kWidth));
  pool.for_each(int64_t(runs.size()) * strips, [&](int chunk) {
    thread_local Scratch scratch;
    const TokenRun run = runs[chunk / strips];
    const int first = chunk % strips * kWidth, columns = std::min(kWidth, a.width - first);
    const StateStrip<kWidth> state{a.states + first, int64_t{a.taps} * a.width, a.width, a.taps, columns,
                                   scratch.of<float>(a.taps * kWidth)};
    state.load_from(a.batch.state_slots[run.first].read);
    for (int64_t token = run.first; token < run.end; token++) {
      const int newest = a.batch.positions[token] % a.taps;
      state.move(a.x + token * a.width + first, state.copy + newest * kWidth);
      for (int i = 0; i < columns; i += kLanes) {
        const int left = columns - i;
        Vec sum = a.bias ? load_up_to(a.bias + first + i, left) : Vec{};
        for (int tap = 0, row = newest; tap < a.taps; tap++) {
          row = row + 1 == a.taps ? 0 : row + 1;
          sum = fma(load_up_to(a.weights + tap * a.width + first + i, left), load(state.copy + row * kWidth + i), sum);
        }
        store_up_to(a.out + token * a.width + first + i, apply(a.function, sum), left);
      }
      state.store_to(a.batch.state_slots[token]);
    }
  });
}

struct RecurArgs {
  const float* qkv;
  const float* steps;
  int32_t heads, key_heads, key_dim, value_dim;
  const float* decay_rates;
  const float* step_bias;
  const float* skips;  // null for the delta rule
  float* states;
  Batch batch;
  float* out;
};

// A state's columns do not depend on one another. A strip of them stays in the L1 cache through a whole prompt.
constexpr int kStripVectors = 4, kStripWidth = kStripVectors * kLanes;

inline float dot(const float* a, const float* b, int size) {
  Vec sums{};
  for (int i = 0; i < size; i += kLanes) sums = fma(load_up_to(a + i, size - i), load_up_to(b + i, size - i), sums);
  return sum_of(sums);
}

inline float softplus(float x) { return x > 20 ? x : std::log1p(std::exp(x)); }

// Takes one token through a strip of one head's state. The state is read once, before its update, for both products.
template <bool IsDeltaRule>
void recur_token(const RecurArgs& a, int64_t token, int head, int first_column, const StateStrip<kStripWidth>& state) {
  constexpr float kL2Eps = 1e-6f;
  const int key_width = a.key_heads * a.key_dim, value_at = head * a.value_dim + first_column;
  const float* row = a.qkv + token * (2 * key_width + a.heads * a.value_dim);
  const float *query = row + head / (a.heads / a.key_heads) * a.key_dim, *key = query + key_width;
  const float* steps = a.steps + token * a.heads * (IsDeltaRule ? 2 : 1);
  const float time = softplus(steps[head] + a.step_bias[head]);
  const Vec decay = exp(splat(time * a.decay_rates[head]));

  Vec by_query[kStripVectors] = {}, by_key[kStripVectors] = {};
  for (int d = 0; d < a.key_dim; d++)
    UNROLL for (int c = 0; c < kStripVectors; c++) {
      Vec held = load(state.copy + d * kStripWidth + c * kLanes);
      by_query[c] = fma(splat(query[d]), held, by_query[c]);
      if (IsDeltaRule) by_key[c] = fma(splat(key[d]), held, by_key[c]);
    }

  const float overlap = dot(query, key, a.key_dim);
  float key_scale = 1, query_scale = 1, strength = time;
  if (IsDeltaRule) {
    key_scale = 1 / std::sqrt(dot(key, key, a.key_dim) + kL2Eps);
    query_scale = 1 / std::sqrt((dot(query, query, a.key_dim) + kL2Eps) * float(a.key_dim));
    strength = 1 / (1 + std::exp(-steps[a.heads + head]));
  }
  Vec written[kStripVectors];
  UNROLL for (int c = 0; c < kStripVectors; c++) {
    const int left = std::max(state.columns - c * kLanes, 0);
    const Vec value = load_up_to(row + 2 * key_width + value_at + c * kLanes, left);
    written[c] = (IsDeltaRule ? value - by_key[c] * decay * key_scale : value) * (strength * key_scale);
    Vec result = fma(written[c], splat(overlap), by_query[c] * decay) * query_scale;
    if (!IsDeltaRule) result = fma(splat(a.skips[head]), value, result);
    store_up_to(a.out + token * a.heads * a.value_dim + value_at + c * kLanes, result, left);
  }

  for (int d = 0; d < a.key_dim; d++) {
    const Vec factor = splat(key[d]);
    float* held = state.copy + d * kStripWidth;
    UNROLL for (int c = 0; c < kStripVectors; c++) store(held + c * kLanes, fma(factor, written[c], load(held + c * kLanes) * decay));
  }
}

// A head's state is stored strip after strip, each as [key_dim][columns].
inline void recur(ThreadPool& pool, const RecurArgs& a, int sequences) {
  const std::vector<TokenRun> runs = a.batch.runs(sequences);
  const int strips = int(ceil_div(a.value_dim, kStripWidth));
  pool.for_each(int64_t(runs.size()) * a.heads * strips, [&](int chunk) {
    thread_local Scratch scratch;
    const TokenRun run = runs[chunk / strips / a.heads];
    const int head = chunk / strips % a.heads;
    const int first = chunk % strips * kStripWidth, columns = std::min(kStripWidth, a.value_dim - first);
    const StateStrip<kStripWidth> state{a.states + (head * a.value_dim + first) * a.key_dim,
                                        int64_t{a.heads} * a.key_dim * a.value_dim, columns, a.key_dim, columns,
                                        scratch.of<float>(a.key_dim * kStripWidth)};
    state.load_from(a.batch.state_slots[run.first].read);
    for (int token = run.first; token < run.end; token++) {
      if (a.skips) recur_token<false>(a, token, head, first, state);
      else recur_token<true>(a, token, head, first, state);
      state.store_to(a.batch.state_slots[token]);
    }
  });
}

}  // namespace continuo
