// The paged cache of keys and values, and how a token's heads are rotated and stored in it.
#pragma once

#include "batch.h"
#include "dots.h"
#include "rows.h"
#include "simd.h"
#include "threads.h"

namespace continuo {

// One layer's cache, of float, int16_t or int8_t. For each block and head it has keys as [dim][token], and then values
// as [token][dim]. A latent cache has only the keys.
//
// Integers are multiplied as words, so two neighbours along the first axis lie together in a lane. Each key and each
// value has a scale that depends on it alone. These follow the values: the keys' first, one for each token.
template <class T>
struct KVCache {
  static constexpr bool kIsScaled = std::is_integral_v<T>;
  static constexpr int kPerLane = kIsScaled ? 2 : 1;
  static constexpr int kMostValue = sizeof(T) == 1 ? 127 : 8191;  // it leaves the softmax weights 18 bits to add up in
  using Dot = std::conditional_t<kIsScaled, WordDot, FloatDot>;

  T* data;
  int kv_heads, head_dim, latent_dim;

  int padded_dim() const { return int(round_up(head_dim, 16)); }
  int value_dim() const { return latent_dim ? latent_dim : head_dim; }
  int vectors_per_head() const { return latent_dim ? kBlockSize : 2 * kBlockSize; }
  T* keys(int block, int head) const {
    return data + (int64_t{block} * kv_heads + head) * vectors_per_head() * (padded_dim() + kIsScaled * sizeof(BFloat) / sizeof(T));
  }
  T* values(int block, int head) const { return keys(block, head) + kBlockSize * padded_dim(); }
  BFloat* key_scales(const T* keys) const { return (BFloat*)(keys + vectors_per_head() * padded_dim()); }
  BFloat* value_scales(const T* keys) const { return key_scales(keys) + (latent_dim ? 0 : kBlockSize); }

  static INLINE Bits load_lanes(const T* from) {
    if constexpr (kIsScaled) return load_words(from);
    else return load_as<Bits>(from);
  }
};

// Copies a head's values, and pads them with zeros.
INLINE void pad_head(const float* head, int dim, int padded_dim, float* to) {
  for (int d = 0; d < padded_dim; d += kLanes) store(to + d, load_up_to(head + d, dim - d));
}

// Returns a key or a value as the cache holds it, padded. `rounded_to_8_bits` in reference.py is the same for int8_t.
template <class T>
const T* encode_head(const float* head, const KVCache<T>& cache, bool is_key, BFloat* scale) {
  thread_local Scratch scratch;
  const int dim = cache.padded_dim();
  float* padded = scratch.of<float>(2 * dim);
  pad_head(head, cache.head_dim, dim, padded);
  if constexpr (!KVCache<T>::kIsScaled) {
    return padded;
  } else {
    const float least = is_key && sizeof(T) == 2 ? word_scale(padded, dim)
                                                 : largest_magnitude(padded, dim) / KVCache<T>::kMostValue + kLeastScale;
    narrow(std::isfinite(least) ? bit_cast<float>(bit_cast<uint32_t>(least) + 0xffff) : NAN, scale);  // upwards
    T* levels = reinterpret_cast<T*>(padded + dim);
    round_to(levels, padded, dim, widen(*scale));
    return levels;
  }
}

// Stores one token's keys, and then any values.
template <class T>
void write_cache_row(const float* kv, const KVCache<T>& cache, const Batch& batch, int token) {
  constexpr int kPerLane = KVCache<T>::kPerLane;
  const int dim = cache.padded_dim(), position = batch.positions[token];
  const int block = batch.blocks_of(token)[position / kBlockSize], slot = position % kBlockSize;
  for (int head = 0; head < cache.kv_heads; head++) {
    T* keys = cache.keys(block, head);
    const T* key = encode_head(kv + head * cache.head_dim, cache, true, cache.key_scales(keys) + slot);
    for (int d = 0; d < dim; d += kPerLane) std::memcpy(keys + d * kBlockSize + slot * kPerLane, key + d, kPerLane * sizeof(T));
    if (cache.latent_dim) continue;
    const T* value = encode_head(kv + (cache.kv_heads + head) * cache.head_dim, cache, false, cache.value_scales(keys) + slot);
    T* values = cache.values(block, head) + slot / kPerLane * kPerLane * dim + slot % kPerLane;
    for (int d = 0; d < dim; d++) values[d * kPerLane] = value[d];
  }
}

// The heads of a row, with `Rotation` and `HeadNorm` of kernels/ops.py.
struct RopeArgs {
  float* x;
  int32_t query_heads, key_heads, value_heads, head_dim;
  const float* table;  // null if nothing is rotated
  const int32_t* table_rows;
  int32_t pairs;
  const float* query_scales;  // may be null
  const float* norm_weights;
  int32_t norm_rows;
  float norm_eps;

  int width() const { return (query_heads + key_heads + value_heads) * head_dim; }
};

inline void rope_row(const RopeArgs& a, int64_t token) {
  float* head = a.x + token * a.width();
  const int64_t table_row = a.table_rows[token];
  const int counts[] = {a.query_heads, a.key_heads, a.value_heads};
  for (int kind = 0; kind < 3; kind++)
    for (int i = 0; i < counts[kind]; i++, head += a.head_dim) {
      if (kind < a.norm_rows) norm_row(head, nullptr, 1, {a.norm_weights + kind * a.head_dim, nullptr, a.norm_eps}, head, a.head_dim);
      if (kind < 2 && a.table) rotate_head(head, a.table + table_row * 2 * a.pairs, a.pairs, a.head_dim);
      if (kind == 0 && a.query_scales)
        for (int d = 0; d < a.head_dim; d++) head[d] *= a.query_scales[table_row];
    }
}

}  // namespace continuo
