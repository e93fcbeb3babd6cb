// Chooses each token's experts. `topk_router` in kernels/ops.py defines it.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <vector>

namespace continuo {

struct Choice { float expert, weight; };

// `Routing` in configs/layers.py.
struct RoutingArgs {
  int32_t top_k, renormalizes, is_sigmoid, num_groups, top_groups;
  float scale, eps;
};

// Sets the ranks of all but the best groups to minus infinity.
inline void keep_best_groups(std::vector<float>& ranks, const RoutingArgs& routing) {
  thread_local std::vector<float> sums;
  sums.resize(routing.num_groups);
  const int size = int(ranks.size()) / routing.num_groups;
  for (int group = 0; group < routing.num_groups; group++) {
    float best[2];
    std::partial_sort_copy(&ranks[group * size], &ranks[group * size] + size, best, best + 2, std::greater<>());
    sums[group] = best[0] + best[1];
  }
  for (int i = 0; i < routing.top_groups; i++) *std::max_element(sums.begin(), sums.end()) = -INFINITY;
  for (int group = 0; group < routing.num_groups; group++)
    if (sums[group] != -INFINITY) std::fill_n(&ranks[group * size], size, -INFINITY);
}

// `bias` and `scales` may be null.
inline void route_row(const float* logits, int experts, const RoutingArgs& routing, const float* bias, const float* scales,
                      Choice* out) {
  thread_local std::vector<float> scores, ranks;
  scores.resize(experts);
  // A row that is not numbers fails through its residual. Here it only has to choose distinct experts.
  std::transform(logits, logits + experts, scores.begin(), [](float x) { return x == x ? std::clamp(x, -1e30f, 1e30f) : 0; });
  if (routing.is_sigmoid)
    for (float& score : scores) score = 1 / (1 + std::exp(-score));
  ranks = scores;
  for (int expert = 0; bias && expert < experts; expert++) ranks[expert] += bias[expert];
  if (routing.top_groups < routing.num_groups) keep_best_groups(ranks, routing);

  const float best = *std::max_element(scores.begin(), scores.end());
  float total = 0;
  for (int i = 0; i < routing.top_k; i++) {
    auto expert = std::max_element(ranks.begin(), ranks.end()) - ranks.begin();
    out[i] = {float(expert), routing.is_sigmoid ? scores[expert] : std::exp(scores[expert] - best)};
    total += out[i].weight;
    ranks[expert] = -INFINITY;
  }
  if (routing.is_sigmoid) total = routing.renormalizes ? total + routing.eps : 1;
  else if (!routing.renormalizes)
    for (float logit : ranks) total += std::exp(logit - best);
  for (int i = 0; i < routing.top_k; i++)
    out[i].weight = out[i].weight / total * routing.scale * (scales ? scales[int(out[i].expert)] : 1);
}

}  // namespace continuo
