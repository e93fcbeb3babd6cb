// Attention over a paged cache, for prompt and output tokens alike.
//
// A query attends to each span of keys on its own, and the results are merged in the spans' order. So the same bits come
// out whether the spans are shared between threads, or between sequences that have a common prefix.
#pragma once

#include <vector>

#include "attention_tile.h"
#include "batch.h"
#include "kv_cache.h"
#include "threads.h"

namespace continuo {

// Lists a step's queries for one key head, in bundles that read the same keys, and divides those into tasks.
class AttentionPlan {
 public:
  struct Bundle {
    int first_query, size;
    int first_span, end_span;
    int64_t first_partial;  // if its spans are in several tasks, where their results wait; otherwise -1
  };
  struct Task { int bundle, first_span, end_span; };

  std::vector<Query> queries;
  std::vector<Bundle> bundles;
  std::vector<Task> tasks;
  std::vector<int> divided;  // the bundles that have several tasks
  int64_t num_partials = 0;

  AttentionPlan(const Attention& kind, const Batch& batch, int sequences, int group) {
    std::vector<TokenRun> runs = batch.runs(sequences);
    std::sort(runs.begin(), runs.end(), [&](TokenRun a, TokenRun b) { return has_lower_blocks(batch, a, b); });
    for (TokenRun run : runs)
      for (int token = run.first; token < run.end; token++) {
        const int position = batch.positions[token], length = batch.positions[run.end - 1] + 1;
        const int first = kind.window ? std::max(position + 1 - kind.window, 0) : 0;
        int end = kind.window ? std::min(length, position + kind.window) : length;
        if (kind.is_causal) end = kind.visible_ends ? kind.visible_ends[token] : position + 1;
        for (int head = 0; head < group; head++) add({batch.blocks_of(token), token, head, position, first, end});
      }
  }

  // Cuts a bundle at its spans if it is too large a part of the work, and `most_partials` allow.
  void divide(int kv_heads, int threads, int64_t most_partials) {
    constexpr int kTasksPerThread = 8;
    auto cost = [](const Bundle& bundle) { return int64_t{bundle.size} * (bundle.end_span - bundle.first_span); };
    int64_t total = 0;
    for (const Bundle& bundle : bundles) total += cost(bundle) * kv_heads;
    for (int index = 0; index < int(bundles.size()); index++) {
      Bundle& bundle = bundles[index];
      const int spans = bundle.end_span - bundle.first_span;
      int64_t parts = std::min<int64_t>(spans, ceil_div(cost(bundle) * kTasksPerThread * threads, total));
      if (threads == 1 || (num_partials + cost(bundle)) * kv_heads > most_partials) parts = 1;
      if (parts > 1) {
        bundle.first_partial = std::exchange(num_partials, num_partials + cost(bundle));
        divided.push_back(index);
      }
      for (int64_t part = 0; part < parts; part++)
        tasks.push_back({index, bundle.first_span + int(spans * part / parts), bundle.first_span + int(spans * (part + 1) / parts)});
    }
  }

  static bool sees(const Query& query, int span) { return query.first < (span + 1) * kKeySpan && query.end > span * kKeySpan; }

  static bool share(const Query& a, const Query& b, int span) {
    if (a.blocks == b.blocks) return true;
    if (!sees(a, span) || !sees(b, span) || std::min(a.end, b.end) < (span + 1) * kKeySpan) return false;
    return std::equal(a.blocks + span * kSpanBlocks, a.blocks + (span + 1) * kSpanBlocks, b.blocks + span * kSpanBlocks);
  }

 private:
  static constexpr int kSpanBlocks = kKeySpan / kBlockSize;

  // An order in which sequences with a common prefix are neighbours.
  static bool has_lower_blocks(const Batch& batch, TokenRun a, TokenRun b) {
    const int length_a = batch.positions[a.first] / kKeySpan * kSpanBlocks, length_b = batch.positions[b.first] / kKeySpan * kSpanBlocks;
    const int32_t *blocks_a = batch.blocks_of(a.first), *blocks_b = batch.blocks_of(b.first);
    return std::lexicographical_compare(blocks_a, blocks_a + length_a, blocks_b, blocks_b + length_b);
  }

  void add(const Query& query) {
    const int first_span = query.first / kKeySpan, end_span = int(ceil_div(query.end, kKeySpan));
    if (bundles.empty() || bundles.back().size == kBundleRows || !share(queries.back(), query, first_span))
      bundles.push_back({int(queries.size()), 0, first_span, end_span, -1});
    Bundle& bundle = bundles.back();
    bundle = {bundle.first_query, bundle.size + 1, std::min(bundle.first_span, first_span), std::max(bundle.end_span, end_span), -1};
    queries.push_back(query);
  }
};

template <class T>
class AttentionRunner {
 public:
  AttentionRunner(const float* queries, int64_t query_stride, int heads, const KVCache<T>& cache, const Attention& kind,
                  const Batch& batch, int sequences, float* out)
      : queries_(queries), query_stride_(query_stride), heads_(heads), group_(heads / cache.kv_heads), cache_(cache), kind_(kind),
        out_(out), partial_bytes_(Partial::bytes(cache.padded_dim())), plan_(kind, batch, sequences, group_) {}

  void run(ThreadPool& pool, Scratch& scratch) {
    constexpr int64_t kMostWaitingBytes = 32 << 20;
    plan_.divide(cache_.kv_heads, pool.size(), kMostWaitingBytes / partial_bytes_);
    waiting_ = {scratch.of<char>(plan_.num_partials * cache_.kv_heads * partial_bytes_), partial_bytes_};
    // Head by head, so that the next bundle may find its keys in the core's own cache.
    const int tasks = int(plan_.tasks.size()), divided = int(plan_.divided.size());
    pool.for_each(tasks * cache_.kv_heads, [&](int index) { run_task(index / tasks, index % tasks); });
    pool.for_each(divided * cache_.kv_heads, [&](int index) { merge_waiting(index / divided, plan_.bundles[plan_.divided[index % divided]]); });
  }

 private:
  using Bundle = AttentionPlan::Bundle;
  using Task = AttentionPlan::Task;
  struct TileOfSpan { int first_row, rows; Keys keys; };

  void run_task(int kv_head, int index) const {
    thread_local Scratch lanes_memory, partials_memory;
    thread_local std::vector<TileOfSpan> tiles;
    const Task& task = plan_.tasks[index];
    const Bundle& bundle = plan_.bundles[task.bundle];
    const Query* rows = &plan_.queries[bundle.first_query];
    uint32_t* lanes = lanes_memory.of<uint32_t>((kBundleRows + 2) * cache_.padded_dim());
    float factors[kBundleRows];
    for (int r = 0; r < bundle.size; r++) factors[r] = prepare_query(rows[r], kv_head, lanes, r);

    const bool merges = bundle.first_partial < 0;
    const Partials merged{partials_memory.of<char>((kBundleRows + kQueryRows) * partial_bytes_), partial_bytes_};
    for (int r = 0; merges && r < bundle.size; r++) begin(merged[r], rows[r], kv_head);
    tiles.clear();
    for (int span = task.first_span; span < task.end_span; span++) list_tiles(bundle, kv_head, span, tiles);
    for (size_t i = 0; i < tiles.size(); i++) {
      const auto [row, height, keys] = tiles[i];
      const Partials results = merges ? merged.from(kBundleRows) : waiting(bundle, kv_head, keys.begin / kKeySpan).from(row);
      const TileQueries queries{rows + row, lanes + row, factors + row, kv_head * group_};
      const Keys following = i + 1 < tiles.size() ? tiles[i + 1].keys : keys_after(kv_head, index);
      AttentionTile<T>(cache_, kind_, queries, keys, results).run(height, following);
      for (int r = 0; merges && r < height; r++) merge(merged[row + r], results[r]);
    }
    for (int r = 0; merges && r < bundle.size; r++) finish(merged[r], rows[r], kv_head);
  }

  void merge_waiting(int kv_head, const Bundle& bundle) const {
    thread_local Scratch memory;
    Partial& merged = *reinterpret_cast<Partial*>(memory.of<char>(partial_bytes_));
    for (int r = 0; r < bundle.size; r++) {
      const Query& query = plan_.queries[bundle.first_query + r];
      begin(merged, query, kv_head);
      for (int span = query.first / kKeySpan; span * kKeySpan < query.end; span++) merge(merged, waiting(bundle, kv_head, span)[r]);
      finish(merged, query, kv_head);
    }
  }

  Partials waiting(const Bundle& bundle, int kv_head, int span) const {
    return waiting_.from(kv_head * plan_.num_partials + bundle.first_partial + (span - bundle.first_span) * bundle.size);
  }

  // Neighbouring rows that read the same blocks make tiles of nearly equal height.
  void list_tiles(const Bundle& bundle, int kv_head, int span, std::vector<TileOfSpan>& tiles) const {
    const Query* rows = &plan_.queries[bundle.first_query];
    for (int first = 0, end; first < bundle.size; first = end) {
      end = first + 1;
      if (!plan_.sees(rows[first], span)) continue;
      while (end < bundle.size && plan_.sees(rows[end], span) && plan_.share(rows[first], rows[end], span)) end++;
      for (int count = int(ceil_div(end - first, kQueryRows)), row = first; count > 0; count--) {
        const int height = (end - row) / count;
        tiles.push_back({row, height, keys_of(rows + row, height, kv_head, span)});
        row += height;
      }
    }
  }

  // It lacks the blocks before every row's window. They would add zero, and may have been given away.
  static Keys keys_of(const Query* rows, int count, int kv_head, int span) {
    int first = rows[0].first, end = rows[0].end;
    for (int r = 1; r < count; r++) {
      first = std::min(first, rows[r].first);
      end = std::max(end, rows[r].end);
    }
    return {rows[0].blocks, kv_head, std::max(first / kBlockSize * kBlockSize, span * kKeySpan), std::min(end, (span + 1) * kKeySpan)};
  }

  // What the next task will probably read first. It is only prefetched.
  Keys keys_after(int kv_head, int index) const {
    const bool is_last = index + 1 == int(plan_.tasks.size());
    const Task& next = plan_.tasks[is_last ? 0 : index + 1];
    const Query& query = plan_.queries[plan_.bundles[next.bundle].first_query];
    return keys_of(&query, 1, (kv_head + is_last) % cache_.kv_heads, std::max(next.first_span, query.first / kKeySpan));
  }

  // Puts a query in column `row` of `lanes`, and returns its factor. The memory after the lanes is scratch.
  float prepare_query(const Query& query, int kv_head, uint32_t* lanes, int row) const {
    const int dim = cache_.padded_dim();
    auto* padded = reinterpret_cast<float*>(lanes + kBundleRows * dim);
    pad_head(queries_ + query.token * query_stride_ + (kv_head * group_ + query.head) * cache_.head_dim, cache_.head_dim, dim, padded);
    float scale = 1;
    if constexpr (KVCache<T>::kIsScaled) {
      round_to(reinterpret_cast<int16_t*>(padded + dim), padded, dim, scale = word_scale(padded, dim));
      padded += dim;
    }
    for (int i = 0; i < dim / KVCache<T>::kPerLane; i++) std::memcpy(lanes + i * kBundleRows + row, padded + i, sizeof *lanes);
    return scale * kind_.scale;
  }

  void begin(Partial& merged, const Query& query, int kv_head) const {
    merged.maximum = kind_.sinks ? kind_.sinks[kv_head * group_ + query.head] : -FLT_MAX;
    merged.totals = Vec{kind_.sinks ? 1.0f : 0.0f};
    std::fill_n(merged.sums(), cache_.padded_dim(), 0.0f);
  }

  void merge(Partial& merged, Partial& next) const {
    const float maximum = std::max(merged.maximum, next.maximum);
    const Vec shrinks = exp(Vec{merged.maximum, next.maximum} - maximum);
    const Vec old = splat(shrinks[0]), added = splat(shrinks[1]), scale = added * next.scale;
    merged.maximum = maximum;
    merged.totals = fma(next.totals, added, merged.totals * old);
    for (int d = 0, dim = cache_.value_dim(); d < dim; d += kLanes)
      store(merged.sums() + d, fma(load(next.sums() + d), scale, load(merged.sums() + d) * old));
  }

  void finish(Partial& merged, const Query& query, int kv_head) const {
    const int dim = cache_.value_dim();
    float* out = out_ + (int64_t{query.token} * heads_ + kv_head * group_ + query.head) * dim;
    const float inverse = 1.0f / sum_of(merged.totals);
    for (int d = 0; d < dim; d += kLanes) store_up_to(out + d, load(merged.sums() + d) * inverse, dim - d);
  }

  const float* const queries_;
  const int64_t query_stride_;
  const int heads_, group_;
  const KVCache<T>& cache_;
  const Attention& kind_;
  float* const out_;
  const int64_t partial_bytes_;
  AttentionPlan plan_;
  Partials waiting_{};
};

}  // namespace continuo
