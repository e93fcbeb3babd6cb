// Attention of a few queries over one span of keys. attention.h plans these, and merges their results.
//
// A score's sum stays in one lane (keys are stored transposed) and so does an output's. Spans lie at fixed positions, and a
// masked key adds exactly zero, so a query's result does not depend on which other queries share its tile.
#pragma once

#include <cfloat>

#include "batch.h"
#include "kv_cache.h"
#include "rows.h"
#include "simd.h"

namespace continuo {

constexpr int kKeySpan = 256;
constexpr int kQueryRows = kRegisters == 32 ? 12 : 6;
constexpr int kBundleRows = 48;  // the queries that take a span in turn, while it is in the core's own cache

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
  const int32_t* blocks;
  int token, head;  // the head is counted within the group that shares a key head
  int position;
  int first, end;  // the keys that it sees
};

// Keys of one span. They begin where a block does.
struct Keys {
  const int32_t* blocks;
  int kv_head, begin, end;
};

// A query's attention over some keys: its output is scale * sums / sum_of(totals). The sums follow it in memory.
struct alignas(kCacheLine) Partial {
  Vec totals;     // of the softmax weights, which are relative to the maximum
  float maximum;  // finite even with no keys, which would otherwise make a NaN
  float scale;

  static int64_t bytes(int padded_dim) { return sizeof(Partial) + padded_dim * sizeof(float); }
  float* sums() { return reinterpret_cast<float*>(this + 1); }
};

// Partials that lie `stride` bytes apart.
struct Partials {
  char* first;
  int64_t stride;

  Partial& operator[](int64_t index) const { return *reinterpret_cast<Partial*>(first + index * stride); }
  Partials from(int64_t index) const { return {first + index * stride, stride}; }
};

struct TileQueries {
  const Query* rows;
  const uint32_t* lanes;  // [dim / kPerLane][kBundleRows]
  const float* factors;   // by row: what its dot products are multiplied by
  int first_head;
};

template <class T>
class AttentionTile {
 public:
  AttentionTile(const KVCache<T>& cache, const Attention& kind, const TileQueries& queries, Keys keys, Partials results)
      : cache_(cache), kind_(kind), queries_(queries), keys_(keys), results_(results), count_(keys.end - keys.begin),
        padded_dim_(cache.padded_dim()) {}

  // `following` is what will be read next.
  void run(int rows, Keys following) {
    plan_reads(following);
    with_constant<kQueryRows>(rows, [&](auto height) {
      for (int key = 0; key < count_; key += kWideFor<height> * kLanes) score<height>(key);
    });
    // Each pass ends in a sum across lanes, whose wait the next row's work hides.
    for (int r = 0; r < rows; r++) find_maximum(r);
    if (kIsScaled) widen_value_scales();
    for (int r = 0; r < rows; r++) weigh(r);
    for (int r = 0; kIsScaled && !cache_.latent_dim && r < rows; r++)
      round_to(words_[r], scores_[r], int(round_up(count_, kLanes)), results_[r].scale);
    with_constant<kQueryRows>(rows, [&](auto height) {
      constexpr int kWide = kWideFor<height>;
      int d = 0;
      if (cache_.latent_dim) {
        for (; d < cache_.latent_dim; d += kWide) add_latents<height>(d);
      } else {
        for (; d + kWide * kLanes <= padded_dim_; d += kWide * kLanes) add_values<height, kWide>(d);
        for (; d < padded_dim_; d += kLanes) add_values<height, 1>(d);
      }
    });
  }

 private:
  using Cache = KVCache<T>;
  using Dot = typename Cache::Dot;
  static constexpr bool kIsScaled = Cache::kIsScaled;
  static constexpr int kPerLane = Cache::kPerLane;
  template <int Rows>
  static constexpr int kWideFor = Rows * 4 + 5 <= kRegisters ? 4 : 2;  // vectors of sums for each row
  static constexpr int kAhead = 4;  // how many reads early a block is prefetched

  // Lists the span's blocks of keys, then those of its values, then the keys that come after it.
  void plan_reads(Keys next) {
    const int blocks = int(ceil_div(count_, kBlockSize));
    for (int i = 0; i < blocks; i++) {
      reads_[i] = cache_.keys(keys_.blocks[keys_.begin / kBlockSize + i], keys_.kv_head);
      reads_[blocks + i] = reads_[i] + (cache_.latent_dim ? 0 : kBlockSize * padded_dim_);
      if (kIsScaled) prefetch(cache_.key_scales(reads_[i]));
    }
    for (int i = 0, key = next.begin; i < kAhead; i++, key += kBlockSize)
      reads_[2 * blocks + i] = cache_.keys(next.blocks[std::min(key, next.end - 1) / kBlockSize], next.kv_head);
  }

  template <int Rows, int Wide = kWideFor<Rows>>
  __attribute__((noinline)) void score(int first_key) {
    const T *keys[Wide], *ahead[Wide];
    const BFloat* scales[Wide];
    UNROLL for (int c = 0; c < Wide; c++) {
      const int key = std::min(first_key + c * kLanes, (count_ - 1) / kLanes * kLanes);  // stay inside the span
      keys[c] = reads_[key / kBlockSize] + key % kBlockSize * kPerLane;
      ahead[c] = reads_[key / kBlockSize + kAhead];
      scales[c] = cache_.key_scales(reads_[key / kBlockSize]) + key % kBlockSize;
    }
    typename Dot::Sums sums[Rows][Wide] = {};
    const uint32_t* lanes = queries_.lanes;
    for (int at = 0, end = cache_.head_dim * kBlockSize; at < end; at += kPerLane * kBlockSize, lanes += kBundleRows) {
      Bits key[Wide];
      UNROLL for (int c = 0; c < Wide; c++) {
        key[c] = Cache::load_lanes(keys[c] + at);
        if (c * kLanes % kBlockSize == 0) prefetch(ahead[c] + at);
      }
      UNROLL for (int r = 0; r < Rows; r++) {
        const Bits query = splat_bytes(lanes + r);
        UNROLL for (int c = 0; c < Wide; c++) sums[r][c] = Dot::add(sums[r][c], key[c], query);
      }
    }
    const float* factors = queries_.factors;
    UNROLL for (int c = 0; c < Wide; c++) {
      const Vec scale = kIsScaled ? load(scales[c]) : splat(1);
      UNROLL for (int r = 0; r < Rows; r++) store(scores_[r] + first_key + c * kLanes, Dot::total(sums[r][c], 0) * scale * factors[r]);
    }
  }

  // Also applies any cap, bias and mask to the row's scores.
  void find_maximum(int r) {
    const Query& query = queries_.rows[r];
    float* scores = scores_[r];
    const int start = keys_.begin, end = int(round_up(count_, kLanes));
    for (int key = 0; kind_.cap && key < end; key += kLanes) store(scores + key, soft_cap(load(scores + key), kind_.cap));
    if (kind_.relative_bias) {
      const int reach = kind_.bias_reach;
      const float* bias = kind_.relative_bias + (queries_.first_head + query.head) * (2 * reach + 1) + reach;
      for (int key = 0; key < end; key++) scores[key] += bias[std::clamp(start + key - query.position, -reach, reach)];
    }
    std::fill(scores, scores + std::clamp(query.first - start, 0, end), -INFINITY);
    std::fill(scores + std::clamp(query.end - start, 0, end), scores + end, -INFINITY);
    Vec largest = splat(-FLT_MAX);
    for (int key = 0; key < end; key += kLanes) largest = max(load(scores + key), largest);
    results_[r].maximum = max_of(largest);
  }

  // The slots past the sequence's end may hold anything.
  void widen_value_scales() {
    for (int key = 0; key < count_; key += kLanes) {
      const Vec scales = load(cache_.value_scales(reads_[key / kBlockSize]) + key % kBlockSize);
      store(value_scales_ + key, lane_indices() < count_ - key ? scales : Vec{});
    }
  }

  // Turns a row's scores into softmax weights times the values' scales, and finds the scale at which those are words.
  void weigh(int r) {
    constexpr float kMostTotal = 0x1p31f / Cache::kMostValue - 2 * kKeySpan;
    Partial& result = results_[r];
    float* scores = scores_[r];
    const Vec maximum = splat(result.maximum);
    Vec totals{}, scaled_totals{}, largest{};
    const int count = count_;
#pragma GCC unroll 4
    for (int key = 0; key < count; key += kLanes) {
      Vec weights = kIsScaled ? rough_exp(load(scores + key) - maximum) : exp(load(scores + key) - maximum);
      totals += weights;
      if (kIsScaled) {
        weights *= load(value_scales_ + key);
        scaled_totals += weights;
        largest = max(weights, largest);
      }
      store(scores + key, weights);
    }
    result.totals = totals;
    result.scale = 1;
    if (kIsScaled && !cache_.latent_dim)
      result.scale = std::max(sum_of(scaled_totals) * (1 / kMostTotal), max_of(largest) * (1.0f / 32700)) + FLT_MIN;
  }

  template <int Rows, int Wide>
  __attribute__((noinline)) void add_values(int d) {
    typename Dot::Sums sums[Rows][Wide] = {};
    const T* const* read = reads_ + ceil_div(count_, kBlockSize);
    const int64_t stride = padded_dim_ * kPerLane;
    for (int first = 0; first < count_; first += kBlockSize, read++) {
      const T *values = read[0] + d * kPerLane, *ahead = read[kAhead] + d * kPerLane;
      for (int key = first, end = std::min(count_, first + kBlockSize); key < end; key += kPerLane, values += stride, ahead += stride) {
        Bits value[Wide];
        UNROLL for (int c = 0; c < Wide; c++) {
          value[c] = Cache::load_lanes(values + c * kLanes * kPerLane);
          if (c * kLanes * kPerLane * sizeof(T) % kCacheLine == 0) prefetch(ahead + c * kLanes * kPerLane);
        }
        UNROLL for (int r = 0; r < Rows; r++) {
          const Bits weights = kIsScaled ? splat_bytes(words_[r] + key) : splat_bytes(scores_[r] + key);
          UNROLL for (int c = 0; c < Wide; c++) sums[r][c] = Dot::add(sums[r][c], value[c], weights);
        }
      }
    }
    const Partials results = results_;
    UNROLL for (int r = 0; r < Rows; r++)
      UNROLL for (int c = 0; c < Wide; c++) store(results[r].sums() + d + c * kLanes, Dot::total(sums[r][c], 0));
  }

  // Values that are part of the keys lie as [dim][token], so each lane sums the keys at its own positions.
  template <int Rows, int Wide = kWideFor<Rows>>
  __attribute__((noinline)) void add_latents(int d) {
    Vec sums[Rows][Wide] = {};
    auto add = [&](int key, auto keep) __attribute__((always_inline)) {
      const T* latents = reads_[key / kBlockSize] + d * kBlockSize + key % kBlockSize * kPerLane;
      Vec value[Wide];
      UNROLL for (int c = 0; c < Wide; c++) {
        const Bits lanes = Cache::load_lanes(latents + c / kPerLane * kPerLane * kBlockSize);
        value[c] = kIsScaled ? to_floats((Ints)(c % 2 ? lanes : lanes << 16) >> 16) : keep((Vec)lanes);
      }
      UNROLL for (int r = 0; r < Rows; r++) {
        const Vec weights = load(scores_[r] + key);
        UNROLL for (int c = 0; c < Wide; c++) sums[r][c] = fma(weights, value[c], sums[r][c]);
      }
    };
    int key = 0;
    for (; key + kLanes <= count_; key += kLanes) add(key, [](Vec v) { return v; });
    // The slots past the sequence's end may hold anything.
    if (key < count_) add(key, [is_stored = lane_indices() < count_ - key](Vec v) { return is_stored ? v : Vec{}; });
    UNROLL for (int r = 0; r < Rows; r++)
      UNROLL for (int c = 0; c < Wide; c++) results_[r].sums()[d + c] = sum_of(sums[r][c]);
  }

  const Cache cache_;
  const Attention& kind_;
  const TileQueries queries_;
  const Keys keys_;
  const Partials results_;
  const int count_, padded_dim_;
  const T* reads_[2 * kKeySpan / kBlockSize + kAhead];
  alignas(kCacheLine) float scores_[kQueryRows][kKeySpan], value_scales_[kKeySpan];
  alignas(kCacheLine) int16_t words_[kQueryRows][kKeySpan];
};

}  // namespace continuo
