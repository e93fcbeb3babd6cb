// The paged cache of keys and values, and how a token's heads are rotated and stored in it.
#pragma once

#include "batch.h"
#include "rows.h"
#include "simd.h"

namespace continuo {

// One layer's cache: for each block and head, keys as [dim][token], then values as [token][dim]. A latent cache has
// only the keys.
//
// Float16 alone would saturate at 65,504. So each key and each value is divided by a power of two that brings its
// largest element near the top of that range. These scales follow the values: the keys' first, one for each token.
template <class T>
struct KVCache {
  static constexpr bool kIsScaled = std::is_same_v<T, Half>;

  T* data;
  int kv_heads, head_dim, latent_dim;

  int padded_dim() const { return int(round_up(head_dim, 16)); }
  int value_dim() const { return latent_dim ? latent_dim : head_dim; }
  int vectors_per_head() const { return latent_dim ? kBlockSize : 2 * kBlockSize; }
  T* keys(int block, int head) const {
    return data + (int64_t{block} * kv_heads + head) * vectors_per_head() * (padded_dim() + kIsScaled);
  }
  T* values(int block, int head) const { return keys(block, head) + kBlockSize * padded_dim(); }
  BFloat* key_scales(const T* keys) const { return (BFloat*)(keys + vectors_per_head() * padded_dim()); }
  BFloat* value_scales(const T* keys) const { return key_scales(keys) + (latent_dim ? 0 : kBlockSize); }
};

// Chooses the scale of a key or a value, and returns its inverse. `rounded_like_the_cache` in reference.py is the same.
INLINE float choose_scale(const float* vector, int dim, BFloat* scale) {
  constexpr int kTopExponent = 14;  // of the largest element, once it is scaled
  uint32_t largest = 0;
  for (int d = 0; d < dim; d++) largest = std::max(largest, bit_cast<uint32_t>(vector[d]) & 0x7fffffffu);
  int biased_exponent = largest ? std::max(int(largest >> 23) - kTopExponent, 1) : 127;
  scale->bits = uint16_t(biased_exponent << 7);
  return bit_cast<float>(uint32_t(254 - biased_exponent) << 23);
}

template <class T>
INLINE void store_vector(const float* vector, int dim, BFloat* scale, T* to, int stride) {
  float factor = 1;
  if constexpr (KVCache<T>::kIsScaled) factor = choose_scale(vector, dim, scale);
  for (int d = 0; d < dim; d++) narrow(vector[d] * factor, to + d * stride);
}

// Stores one token's keys, and then any values.
template <class T>
void write_cache_row(const float* kv, const KVCache<T>& cache, const Batch& batch, int token) {
  int dim = cache.head_dim, position = batch.positions[token];
  int block = batch.blocks_of(token)[position / kBlockSize], slot = position % kBlockSize;
  for (int head = 0; head < cache.kv_heads; head++) {
    T* keys = cache.keys(block, head);
    store_vector(kv + head * dim, dim, cache.key_scales(keys) + slot, keys + slot, kBlockSize);
    if (cache.latent_dim) continue;
    T* values = cache.values(block, head) + slot * cache.padded_dim();
    store_vector(kv + (cache.kv_heads + head) * dim, dim, cache.value_scales(keys) + slot, values, 1);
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
