// Picks the next token for one row of logits. kernels/sampling.py defines the rules and the layouts.
#pragma once

#include <cfloat>
#include <functional>
#include <vector>

#include "simd.h"
#include "threads.h"

namespace continuo {

constexpr int kMaxLogprobs = 20;  // MAX_LOGPROBS in configs/limits.py

struct SamplingRow {
  float temperature, top_p, min_p, repetition_penalty, presence_penalty, frequency_penalty;
  int32_t top_k, prompt_length, min_length, num_logprobs, num_biased, num_stop_ids;
  uint32_t key_low, key_high;
};

struct SamplingTables {
  const SamplingRow* rows;
  const int32_t* bias_ids;
  const float* bias_values;
  const int32_t* stop_ids;
  const int32_t* mask_indices;
  const uint32_t* masks;
  int64_t bias_stride, stop_stride, mask_stride;
};

struct Sample {
  int32_t token_id, rank;
  float logprob;
  int32_t top_ids[kMaxLogprobs];
  float top_logprobs[kMaxLogprobs];
};

template <class U>
INLINE U scramble(U x) {
  x = (x ^ x >> 16) * 0x85ebca6bu;
  x = (x ^ x >> 13) * 0xc2b2ae35u;
  return x ^ x >> 16;
}

class Sampler {
 public:
  // `sequence` holds the `length` tokens that come before the one to pick. `mask` may be null.
  void sample(const float* logits, int vocab, const SamplingTables& tables, int row, const uint32_t* mask,
              const int32_t* sequence, int length, Sample& out) {
    const SamplingRow& params = tables.rows[row];
    vocab_ = vocab;
    bool scores = length < params.prompt_length;
    const float* adjusted = scores ? logits : adjust(logits, tables, row, mask, sequence, length);
    float best = maximum(adjusted);
    if (!std::isfinite(best)) {
      out.token_id = -1;
      return;
    }
    if (scores) out.token_id = sequence[length];
    else out.token_id = params.temperature == 0 ? first_at_least(adjusted, best) : draw(adjusted, best, params, length);
    if (params.num_logprobs >= 0) report_logprobs(logits, params.num_logprobs, out);
  }

 private:
  struct Candidate { float value; int id; };

  Vec logits_at(const float* logits, int i) const { return load_up_to(logits + i, vocab_ - i, -INFINITY); }

  // Visits the ids whose logit is at least `floor`, in order. The visitor may raise the floor.
  template <class Visit>
  INLINE void scan(const float* logits, const float& floor, Visit visit) const {
    for (int i = 0; i < vocab_; i += kLanes)
      for (unsigned lanes = lanes_at_least(logits_at(logits, i), splat(floor)); lanes; lanes &= lanes - 1)
        if (int id = i + __builtin_ctz(lanes); id < vocab_) visit(id);
  }

  // NaN if any logit is.
  float maximum(const float* logits) const {
    Vec largest = splat(-INFINITY);
    unsigned numbers = ~0u;
    for (int i = 0; i < vocab_; i += kLanes) {
      Vec values = logits_at(logits, i);
      largest = max(values, largest);
      numbers &= lanes_at_least(values, values);
    }
    return numbers == (1u << kLanes) - 1 ? max_of(largest) : NAN;
  }

  int first_at_least(const float* logits, float floor) const {
    int first = vocab_;
    scan(logits, floor, [&](int id) { first = std::min(first, id); });
    return first;
  }

  double total_weight(const float* logits, float best, float inverse_temperature) const {
    constexpr int kRun = 1024;  // short fp32 sums, added in fp64, lose no small terms
    double total = 0;
    for (int start = 0; start < vocab_; start += kRun) {
      Vec sums{};
      for (int i = start; i < std::min(vocab_, start + kRun); i += kLanes)
        sums += exp((logits_at(logits, i) - best) * inverse_temperature);
      total += sum_of(sums);
    }
    return total;
  }

  const float* adjust(const float* logits, const SamplingTables& tables, int row, const uint32_t* mask,
                      const int32_t* sequence, int length) {
    const SamplingRow& params = tables.rows[row];
    bool penalised = params.repetition_penalty != 1 || params.presence_penalty != 0 || params.frequency_penalty != 0;
    int banned = !mask && length < params.min_length ? params.num_stop_ids : 0;
    if (!penalised && !banned && !mask && !params.num_biased) return logits;
    float* adjusted = adjusted_.of<float>(vocab_);
    if (mask) copy_allowed(logits, mask, adjusted);  // biases and penalties leave minus infinity as it is
    else std::copy_n(logits, vocab_, adjusted);
    for (int i = 0; i < params.num_biased; i++)
      adjusted[tables.bias_ids[row * tables.bias_stride + i]] += tables.bias_values[row * tables.bias_stride + i];
    if (penalised) penalise(adjusted, params, sequence, length);
    for (int i = 0; i < banned; i++) adjusted[tables.stop_ids[row * tables.stop_stride + i]] = -INFINITY;
    return adjusted;
  }

  // Most words of a grammar's mask allow nothing, or nearly everything.
  void copy_allowed(const float* logits, const uint32_t* mask, float* out) const {
    int whole = vocab_ / 32 * 32;
    for (int first = 0; first < whole; first += 32) {
      uint32_t word = mask[first / 32];
      if (__builtin_popcount(word) < 16) {
        std::fill_n(out + first, 32, -INFINITY);
        for (; word; word &= word - 1) out[first + __builtin_ctz(word)] = logits[first + __builtin_ctz(word)];
      } else {
        std::copy_n(logits + first, 32, out + first);
        for (word = ~word; word; word &= word - 1) out[first + __builtin_ctz(word)] = -INFINITY;
      }
    }
    for (int id = whole; id < vocab_; id++) out[id] = mask[id / 32] >> id % 32 & 1 ? logits[id] : -INFINITY;
  }

  // Counts come from the sequence itself, so preemption has no sampler state to rebuild.
  void penalise(float* logits, const SamplingRow& params, const int32_t* sequence, int length) {
    constexpr int kUnseen = -1;
    counts_.resize(vocab_, kUnseen);
    for (int i = 0; i < length; i++) counts_[sequence[i]] = std::max(counts_[sequence[i]], 0) + (i >= params.prompt_length);
    for (int i = 0; i < length; i++) {
      int id = sequence[i], count = counts_[id];
      if (count == kUnseen) continue;
      counts_[id] = kUnseen;
      float logit = logits[id] > 0 ? logits[id] / params.repetition_penalty : logits[id] * params.repetition_penalty;
      logits[id] = logit - params.frequency_penalty * float(count) - (count ? params.presence_penalty : 0.0f);
    }
  }

  // Leaves in `candidates_` the k largest logits and any that tie with the last; returns that last.
  // Those below `floor` never count, or all that a grammar has masked would tie.
  float keep_largest(const float* logits, int k, float floor) {
    size_t room = 2 * size_t(k) + 64;
    auto prune = [&] {
      auto kth = candidates_.begin() + (k - 1);
      std::nth_element(candidates_.begin(), kth, candidates_.end(), [](auto a, auto b) { return a.value > b.value; });
      floor = kth->value;
      candidates_.erase(std::remove_if(kth, candidates_.end(), [&](auto c) { return c.value < floor; }), candidates_.end());
      room = std::max(room, 2 * candidates_.size());
    };
    candidates_.clear();
    scan(logits, floor, [&](int id) {
      candidates_.push_back({logits[id], id});
      if (candidates_.size() >= room) prune();
    });
    if (candidates_.size() >= size_t(k)) prune();
    return floor;
  }

  // The largest logit such that the candidates at or above it weigh `mass`: a weighted quickselect.
  template <class Weight>
  float nucleus_floor(double mass, Weight weight) {
    auto first = candidates_.begin(), last = candidates_.end();
    float floor = -INFINITY;
    while (first < last) {
      auto middle = first + (last - first) / 2;
      std::nth_element(first, middle, last, [](auto a, auto b) { return a.value > b.value; });
      double upper = 0;
      for (auto c = first; c <= middle; ++c) upper += weight(c->value);
      if (upper >= mass) {
        floor = middle->value;
        last = middle;
      } else {
        mass -= upper;
        first = middle + 1;
      }
    }
    return floor;
  }

  // top_k, top_p and min_p each keep the logits above some floor, so none of them needs a sort.
  float filter_floor(const float* logits, float best, const SamplingRow& params) {
    float inverse_temperature = 1.0f / params.temperature;
    bool has_top_k = params.top_k > 0 && params.top_k < vocab_;
    float floor = has_top_k ? keep_largest(logits, params.top_k, -FLT_MAX) : -FLT_MAX;
    if (params.top_p < 1) {
      auto weight = [&](float logit) { return std::exp((logit - best) * inverse_temperature); };
      double total = 0;
      if (has_top_k) {
        for (Candidate candidate : candidates_) total += weight(candidate.value);
      } else {
        total = total_weight(logits, best, inverse_temperature);
        // All the tokens below this together weigh less than what top_p drops.
        float negligible = best + params.temperature * float(std::log(0.5 * (1.0 - params.top_p) * total / vocab_));
        candidates_.clear();
        scan(logits, negligible, [&](int id) { candidates_.push_back({logits[id], id}); });
      }
      floor = std::max(floor, nucleus_floor(params.top_p * total, weight));
    }
    if (params.min_p > 0) floor = std::max(floor, best + params.temperature * std::log(params.min_p));
    return floor;
  }

  // Gumbel-max, as a race: the winner has the largest weight / -log(1 - u). Since that divisor is at
  // least u, few tokens need the logarithm.
  int draw(const float* logits, float best, const SamplingRow& params, int position) {
    Vec floor = splat(filter_floor(logits, best, params));
    float inverse_temperature = 1.0f / params.temperature, lead = 0;
    uint32_t low = scramble(params.key_low ^ scramble(uint32_t(position)));
    uint32_t high = scramble(params.key_high + uint32_t(position));
    int winner = -1;
    for (int i = 0; i < vocab_; i += kLanes) {
      Vec values = logits_at(logits, i);
      unsigned lanes = lanes_at_least(values, floor);
      if (!lanes) continue;
      Vec weights = exp((values - best) * inverse_temperature);
      Bits noise = scramble(scramble((Bits)(lane_indices() + i) ^ low) + high);
      Vec uniform = (__builtin_convertvector((Ints)(noise >> 1), Vec) + 0.5f) * 0x1.fffffep-32f;
      for (lanes &= lanes_at_least(weights, uniform * lead); lanes; lanes &= lanes - 1) {
        int lane = __builtin_ctz(lanes);
        float score = weights[lane] / -std::log1p(-uniform[lane]);
        if (score > lead) {
          lead = score;
          winner = i + lane;
        }
      }
    }
    return winner;
  }

  void report_logprobs(const float* logits, int count, Sample& out) {
    float best = maximum(logits), log_total = float(std::log(total_weight(logits, best, 1.0f)));
    float chosen = logits[out.token_id];
    out.logprob = chosen - best - log_total;
    out.rank = 1;
    scan(logits, chosen, [&](int id) { out.rank += logits[id] > chosen || id < out.token_id; });
    if (count == 0) return;
    keep_largest(logits, count, -INFINITY);
    std::partial_sort(candidates_.begin(), candidates_.begin() + count, candidates_.end(),
                      [](auto a, auto b) { return a.value > b.value || (a.value == b.value && a.id < b.id); });
    for (int i = 0; i < count; i++) {
      out.top_ids[i] = candidates_[i].id;
      out.top_logprobs[i] = candidates_[i].value - best - log_total;
    }
  }

  int vocab_ = 0;
  Scratch adjusted_;
  std::vector<int> counts_;
  std::vector<Candidate> candidates_;
};

}  // namespace continuo
