// Attention over a paged cache, for prompt and output tokens alike.
//
// A score's sum stays in one lane (keys are stored transposed) and so does an output's. The softmax
// runs over fixed spans of keys at absolute positions. A masked key adds exactly zero, so a query's
// result does not depend on which other queries share its tile.
#pragma once

#include <cfloat>
#include <vector>

#include "batch.h"
#include "kv_cache.h"
#include "rows.h"
#include "simd.h"
#include "threads.h"

namespace continuo {

constexpr int kKeySpan = 256;
constexpr int kQueryRows = kRegisters == 32 ? 12 : 6;

// `Attention` in configs/layers.py, and `AttentionExtras` in kernels/ops.py.
struct Attention {
  float scale;
  int32_t window;
  float cap;
  int32_t is_causal;
  const float* sinks;  // this and the next two may be null
  const float* relative_bias;
  const int32_t* visible_ends;
  int32_t bias_reach;
};

struct Query {
  const float* values;
  float* out;
  int head, position;
  int first, end;  // the keys that it sees
};

// The part of a sequence that a tile reads. It begins where a block does.
struct Keys {
  const int32_t* blocks;
  int begin, length;
};

// Attends with `Rows` queries of one sequence that share a key head, reading each key once for all.
template <class T, int Rows>
class QueryTile {
 public:
  QueryTile(const KVCache<T>& cache, int kv_head, Keys keys, Keys following, float* scratch)
      : cache_(cache), kv_head_(kv_head), keys_(keys), following_(following), padded_dim_(cache.padded_dim()),
        scores_(scratch), outputs_(scores_ + Rows * kKeySpan), queries_(outputs_ + Rows * padded_dim_) {}

  static int64_t scratch_size(const KVCache<T>& cache) { return Rows * (kKeySpan + 2 * cache.padded_dim()); }

  void attend(const Query* queries, const Attention& kind) {
    std::fill_n(outputs_, Rows * padded_dim_, 0.0f);
    for (int r = 0; r < Rows; r++) {
      for (int d = 0; d < cache_.head_dim; d++) queries_[d * Rows + r] = queries[r].values[d] * kind.scale;
      maxima_[r] = -FLT_MAX;  // finite, so that a span before the row's window makes no NaN
      totals_[r] = Vec{};
      if (kind.sinks) {
        maxima_[r] = kind.sinks[queries[r].head];
        totals_[r][0] = 1;
      }
    }
    // The first span lacks the blocks before every row's window. They would add zero, and may have been given away.
    for (int start = keys_.begin, count; start < keys_.length; start += count) {
      count = std::min(kKeySpan - start % kKeySpan, keys_.length - start);
      plan_reads(start, count);
      for (int key = 0; key < count; key += kWide * kLanes) score(key, count);
      if (kIsScaled) apply_scales(count);
      for (int r = 0; r < Rows; r++) weigh(r, queries[r], kind, start, count);
      int d = 0;
      if (cache_.latent_dim) {
        for (; d < cache_.latent_dim; d += kWide) add_latents(count, d);
      } else {
        for (; d + kWide * kLanes <= padded_dim_; d += kWide * kLanes) add_values<kWide>(count, d);
        for (; d < padded_dim_; d += kLanes) add_values<1>(count, d);
      }
    }
    for (int r = 0; r < Rows; r++) {
      float inverse = 1.0f / sum_of(totals_[r]);
      for (int d = 0; d < cache_.value_dim(); d++) queries[r].out[d] = outputs_[r * padded_dim_ + d] * inverse;
    }
  }

 private:
  static constexpr bool kIsScaled = KVCache<T>::kIsScaled;
  static constexpr int kWide = Rows * 4 + 5 <= kRegisters ? 4 : 2;  // vectors of sums for each row
  static constexpr int kAhead = 4;  // how many reads early a block is prefetched
  static constexpr bool kPrefetches = Rows < kQueryRows;  // full tiles are a prompt's, whose keys are cached by now

  // Lists the span's blocks of keys, then those of its values, then the keys that come after it.
  void plan_reads(int start, int count) {
    int blocks = int(ceil_div(count, kBlockSize));
    for (int i = 0; i < blocks; i++) {
      reads_[i] = cache_.keys(keys_.blocks[start / kBlockSize + i], kv_head_);
      reads_[blocks + i] = reads_[i] + (cache_.latent_dim ? 0 : kBlockSize * padded_dim_);
      if (kIsScaled && kPrefetches) prefetch(cache_.key_scales(reads_[i]));
    }
    bool is_last = start + count == keys_.length;
    Keys next = is_last ? following_ : keys_;
    for (int i = 0, key = is_last ? next.begin : start + count; i < kAhead; i++, key += kBlockSize)
      reads_[2 * blocks + i] = cache_.keys(next.blocks[std::min(key, next.length - 1) / kBlockSize], kv_head_);
  }

  INLINE void score(int first_key, int count) const {
    const T *keys[kWide], *ahead[kWide];
    UNROLL for (int c = 0; c < kWide; c++) {
      int key = std::min(first_key + c * kLanes, (count - 1) / kLanes * kLanes);  // stay inside the span
      keys[c] = reads_[key / kBlockSize] + key % kBlockSize;
      ahead[c] = reads_[key / kBlockSize + kAhead];
    }
    Vec sums[Rows][kWide] = {};
    for (int d = 0; d < cache_.head_dim; d++) {
      Vec key[kWide];
      UNROLL for (int c = 0; c < kWide; c++) {
        key[c] = load(keys[c] + d * kBlockSize);
        if (kPrefetches && c * kLanes % kBlockSize == 0) prefetch(ahead[c] + d * kBlockSize);
      }
      UNROLL for (int r = 0; r < Rows; r++) {
        Vec query = splat(queries_[d * Rows + r]);
        UNROLL for (int c = 0; c < kWide; c++) sums[r][c] = fma(query, key[c], sums[r][c]);
      }
    }
    UNROLL for (int r = 0; r < Rows; r++)
      UNROLL for (int c = 0; c < kWide; c++) store(scores_ + r * kKeySpan + first_key + c * kLanes, sums[r][c]);
  }

  // Applies the keys' scales to the span's scores, and widens the values' scales for `weigh`.
  void apply_scales(int count) {
    for (int key = 0; key < count; key += kLanes) {
      const T* keys = reads_[key / kBlockSize];
      Vec scales = load(cache_.key_scales(keys) + key % kBlockSize);
      UNROLL for (int r = 0; r < Rows; r++) store(scores_ + r * kKeySpan + key, load(scores_ + r * kKeySpan + key) * scales);
      store(value_scales_ + key, load(cache_.value_scales(keys) + key % kBlockSize));
    }
  }

  // Turns a row's scores into softmax weights, and notes how its earlier sums must shrink.
  void weigh(int r, const Query& query, const Attention& kind, int start, int count) {
    float* scores = scores_ + r * kKeySpan;
    int end = int(round_up(count, kLanes));
    for (int key = 0; kind.cap && key < end; key += kLanes) store(scores + key, soft_cap(load(scores + key), kind.cap));
    if (kind.relative_bias) {
      const int reach = kind.bias_reach;
      const float* bias = kind.relative_bias + query.head * (2 * reach + 1) + reach;
      for (int key = 0; key < end; key++) scores[key] += bias[std::clamp(start + key - query.position, -reach, reach)];
    }
    std::fill(scores, scores + std::clamp(query.first - start, 0, end), -INFINITY);
    std::fill(scores + std::clamp(query.end - start, 0, end), scores + end, -INFINITY);
    Vec largest = splat(maxima_[r]);
    for (int key = 0; key < end; key += kLanes) largest = max(load(scores + key), largest);
    float maximum = max_of(largest);
    Vec shrink = exp(splat(maxima_[r] - maximum)), total = totals_[r] * shrink;
    for (int key = 0; key < end; key += kLanes) {
      Vec weights = exp(load(scores + key) - maximum);
      store(scores + key, kIsScaled ? weights * load(value_scales_ + key) : weights);
      total += weights;
    }
    maxima_[r] = maximum;
    totals_[r] = total;
    shrinks_[r] = shrink[0];
  }

  // Inlined beside the scaling, gcc keeps some of its sums on the stack, which costs half as much time again.
  template <int Wide>
  __attribute__((noinline)) void add_values(int count, int d) {
    Vec sums[Rows][Wide];
    UNROLL for (int r = 0; r < Rows; r++)
      UNROLL for (int c = 0; c < Wide; c++) sums[r][c] = load(outputs_ + r * padded_dim_ + d + c * kLanes) * shrinks_[r];
    const T* const* read = reads_ + ceil_div(count, kBlockSize);
    for (int first = 0; first < count; first += kBlockSize, read++) {
      const T *values = read[0] + d, *ahead = read[kAhead] + d;
      int end = std::min(count, first + kBlockSize);
      for (int key = first; key < end; key++, values += padded_dim_, ahead += padded_dim_) {
        Vec value[Wide];
        UNROLL for (int c = 0; c < Wide; c++) {
          value[c] = load(values + c * kLanes);
          if (kPrefetches && c * kLanes * sizeof(T) % kCacheLine == 0) prefetch(ahead + c * kLanes);
        }
        UNROLL for (int r = 0; r < Rows; r++) {
          Vec weight = splat(scores_[r * kKeySpan + key]);
          UNROLL for (int c = 0; c < Wide; c++) sums[r][c] = fma(weight, value[c], sums[r][c]);
        }
      }
    }
    UNROLL for (int r = 0; r < Rows; r++)
      UNROLL for (int c = 0; c < Wide; c++) store(outputs_ + r * padded_dim_ + d + c * kLanes, sums[r][c]);
  }

  // Values that are part of the keys lie as [dim][token], so each lane sums the keys at its own positions.
  __attribute__((noinline)) void add_latents(int count, int d) {
    Vec sums[Rows][kWide] = {};
    auto add = [&](int key, auto keep) __attribute__((always_inline)) {
      const T* latents = reads_[key / kBlockSize] + d * kBlockSize + key % kBlockSize;
      Vec value[kWide];
      UNROLL for (int c = 0; c < kWide; c++) value[c] = keep(load(latents + c * kBlockSize));
      UNROLL for (int r = 0; r < Rows; r++) {
        Vec weights = keep(load(scores_ + r * kKeySpan + key));
        UNROLL for (int c = 0; c < kWide; c++) sums[r][c] = fma(weights, value[c], sums[r][c]);
      }
    };
    int key = 0;
    for (; key + kLanes <= count; key += kLanes) add(key, [](Vec v) { return v; });
    // The slots past the sequence's end may hold anything.
    if (key < count) add(key, [is_stored = lane_indices() < count - key](Vec v) { return is_stored ? v : Vec{}; });
    UNROLL for (int r = 0; r < Rows; r++)
      UNROLL for (int c = 0; c < kWide; c++) {
        float& output = outputs_[r * padded_dim_ + d + c];
        output = output * shrinks_[r] + sum_of(sums[r][c]);
      }
  }

  const KVCache<T>& cache_;
  const int kv_head_;
  const Keys keys_, following_;
  const int padded_dim_;
  float *const scores_, *const outputs_, *const queries_;
  const T* reads_[2 * kKeySpan / kBlockSize + kAhead];
  float value_scales_[kKeySpan];
  float maxima_[Rows], shrinks_[Rows];
  Vec totals_[Rows];
};

template <class T>
void attention(ThreadPool& pool, const float* queries, int64_t query_stride, int heads, const KVCache<T>& cache,
               const Attention& kind, const Batch& batch, int sequences, float* out) {
  // For one key head, query i is that of token i / group and of head i % group within the group.
  struct Queries { int first, count, last_token; };
  const int group = heads / cache.kv_heads;
  std::vector<Queries> tiles;
  for (TokenRun run : batch.runs(sequences))
    for (int first = run.first * group, end = run.end * group; first < end; first += kQueryRows)
      tiles.push_back({first, std::min(kQueryRows, end - first), run.end - 1});
  auto first_visible = [&](int token) { return kind.window ? std::max(batch.positions[token] + 1 - kind.window, 0) : 0; };
  auto end_visible = [&](int token, Queries tile) {
    if (kind.is_causal) return kind.visible_ends ? kind.visible_ends[token] : batch.positions[token] + 1;
    int length = batch.positions[tile.last_token] + 1;
    return kind.window ? std::min(length, batch.positions[token] + kind.window) : length;
  };
  auto keys_of = [&](Queries tile) {
    int first = tile.first / group, last = (tile.first + tile.count - 1) / group;
    return Keys{batch.blocks_of(first), first_visible(first) / kBlockSize * kBlockSize, end_visible(last, tile)};
  };

  // Head by head, so that sequences with a common prefix find its keys in the core's own cache.
  pool.for_each(int64_t(tiles.size()) * cache.kv_heads, [&](int chunk) {
    thread_local Scratch scratch;
    int kv_head = chunk / int(tiles.size());
    Queries tile = tiles[chunk % tiles.size()], next = tiles[(chunk + 1) % tiles.size()];
    Query rows[kQueryRows];
    for (int r = 0; r < tile.count; r++) {
      int token = (tile.first + r) / group, head = kv_head * group + (tile.first + r) % group;
      rows[r] = {queries + token * query_stride + head * cache.head_dim,
                 out + (int64_t{token} * heads + head) * cache.value_dim(),
                 head, batch.positions[token], first_visible(token), end_visible(token, tile)};
    }
    with_constant<kQueryRows>(tile.count, [&](auto height) {
      using Attender = QueryTile<T, height>;
      Attender(cache, kv_head, keys_of(tile), keys_of(next), scratch.of<float>(Attender::scratch_size(cache))).attend(rows, kind);
    });
  });
}

}  // namespace continuo
