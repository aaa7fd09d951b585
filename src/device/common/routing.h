// A router's choice for one row, on the host.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <functional>
#include <limits>
#include <numeric>
#include <span>
#include <utility>

#include "device/common/expert_scratch.h"

namespace tailrace {

/// Each is null, or has a value for each expert: see `ExpertSet`.
struct RouterTerms {
  const float* choice_biases = nullptr;
  const float* expert_scales = nullptr;
};

inline float sigmoid_of(float score) { return 1 / (1 + std::exp(-score)); }

inline float shared_weight(const Routing& routing, const float* scores) {
  return routing.gates_shared ? sigmoid_of(scores[routing.experts]) : 1;
}

/// The indices of the `count` highest merits come first, the earliest among equals.
inline std::array<int, kMaxExperts> rank_merits(std::span<const float> merits, int count) {
  std::array<int, kMaxExperts> order{};
  std::iota(order.begin(), order.begin() + std::ssize(merits), 0);
  std::ranges::partial_sort(order.begin(), order.begin() + count, order.begin() + std::ssize(merits), {},
                            [&](int index) { return std::pair(-merits[index], index); });
  return order;
}

inline void keep_best_groups(const Routing& routing, std::span<float> merits) {
  const std::size_t size = routing.experts / routing.groups;
  std::array<float, kMaxExpertGroups> of_groups{};
  for (int group = 0; group < routing.groups; ++group) {
    float best = -std::numeric_limits<float>::infinity();
    float second = best;
    for (const float merit : merits.subspan(group * size, size)) {
      second = std::max(second, std::min(best, merit));
      best = std::max(best, merit);
    }
    of_groups[group] = routing.sigmoid && size > 1 ? best + second : best;
  }
  const auto order = rank_merits(std::span(of_groups).first(routing.groups), routing.kept_groups);
  for (int place = routing.kept_groups; place < routing.groups; ++place) {
    std::ranges::fill(merits.subspan(order[place] * size, size), -std::numeric_limits<float>::infinity());
  }
}

/// Writes `routing.chosen` choices, which number the experts among all the layer's.
inline void choose_on_host(const Routing& routing, const RouterTerms& terms, const float* scores,
                           std::span<ExpertChoice> choices) {
  std::array<float, kMaxExperts> all_merits{};
  const std::span merits = std::span(all_merits).first(routing.experts);
  for (int expert = 0; expert < routing.experts; ++expert) {
    float merit = routing.sigmoid ? sigmoid_of(scores[expert]) : scores[expert];
    if (terms.choice_biases != nullptr) merit += terms.choice_biases[expert];
    // NaN comes first, so that it reaches the row's logits.
    constexpr float kMost = std::numeric_limits<float>::max();
    merits[expert] = std::isnan(merit) ? kMost : std::clamp(merit, -kMost, kMost);
  }
  if (routing.groups > 1) keep_best_groups(routing, merits);
  const auto order = rank_merits(merits, routing.chosen);

  const auto mass_of = [&](int expert) {
    return routing.sigmoid ? sigmoid_of(scores[expert]) : std::exp(scores[expert] - scores[order.front()]);
  };
  float mass = routing.sigmoid && !routing.renormalized ? 1 : kLeastMass;
  if (routing.renormalized) {
    for (int place = 0; place < routing.chosen; ++place) mass += mass_of(order[place]);
  } else if (!routing.sigmoid) {
    for (int expert = 0; expert < routing.experts; ++expert) mass += mass_of(expert);
  }
  for (int place = 0; place < routing.chosen; ++place) {
    const int expert = order[place];
    const float own_scale = terms.expert_scales != nullptr ? terms.expert_scales[expert] : 1;
    choices[place] = {expert, mass_of(expert) / mass * routing.scale * own_scale};
  }
}

}  // namespace tailrace
