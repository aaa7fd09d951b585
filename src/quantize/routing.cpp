#include "quantize/routing.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

namespace tailrace {
namespace {

/// A smaller share tells nothing, and its square could underflow in the moments.
constexpr float kLeastShare = 1e-6F;

double sum_of_powers(const std::vector<float>& values, double power) {
  double sum = 0;
  for (const double value : values) sum += std::pow(value, power);
  return sum;
}

}  // namespace

double RoutedRows::energy() const { return sum_of_powers(shares, 2); }

double RoutedRows::effective_count() const { return rows.empty() ? 0 : energy() * energy() / sum_of_powers(shares, 4); }

std::vector<SublayerSpec> experts_of(const SublayerSpec& mixture) {
  const auto& spec = std::get<ExpertsSpec>(mixture.body);
  std::vector<SublayerSpec> experts;
  experts.reserve(spec.downs.size() + 1);
  for (std::size_t index = 0; index < spec.downs.size(); ++index) {
    experts.push_back({mixture.input_norm, MlpSpec{spec.gate_ups[index], spec.downs[index]}});
  }
  if (!spec.shared.empty()) experts.push_back({mixture.input_norm, spec.shared});
  return experts;
}

void route_row(std::int32_t row, std::span<const float> scores, const Routing& routing, std::span<RoutedRows> routed) {
  const auto give = [&](int expert, float share) {
    if (share < kLeastShare) return;
    routed[expert].rows.push_back(row);
    routed[expert].shares.push_back(share);
  };
  std::vector<int> ranked(routing.experts);
  std::iota(ranked.begin(), ranked.end(), 0);
  const std::span chosen = std::span(ranked).first(routing.chosen);
  std::ranges::partial_sort(ranked, ranked.begin() + routing.chosen, {},
                            [&](int expert) { return std::pair(-scores[expert], expert); });
  const float best = scores[ranked.front()];
  float total = 0;
  for (const int expert : routing.renormalized ? chosen : std::span(ranked)) total += std::exp(scores[expert] - best);
  for (const int expert : chosen) give(expert, std::exp(scores[expert] - best) / total);
  if (std::ssize(scores) > routing.experts) give(routing.experts, 1 / (1 + std::exp(-scores.back())));
}

}  // namespace tailrace
