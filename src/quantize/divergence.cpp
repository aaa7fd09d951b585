#include "quantize/divergence.h"

#include <algorithm>
#include <cmath>

namespace tailrace {

Divergence divergence(std::span<const float> first, std::span<const float> second) {
  const auto first_best = std::ranges::max_element(first);
  const auto second_best = std::ranges::max_element(second);
  double first_sum = 0;
  double second_sum = 0;
  double weighted_gaps = 0;
  for (std::size_t token = 0; token < first.size(); ++token) {
    const float own = first[token] - *first_best;
    const float other = second[token] - *second_best;
    const double weight = std::exp(own);
    first_sum += weight;
    second_sum += std::exp(other);
    weighted_gaps += weight * (own - other);
  }
  return {std::max(weighted_gaps / first_sum + std::log(second_sum / first_sum), 0.0),
          first_best - first.begin() == second_best - second.begin()};
}

}  // namespace tailrace
