#include "quantize/routing.h"

#include <cmath>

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

void route_row(std::int32_t row, const float* scores, const Routing& routing, const RouterTerms& terms,
               std::span<RoutedRows> routed) {
  std::vector<ExpertChoice> choices(routing.chosen);
  choose_on_host(routing, terms, scores, choices);
  if (std::ssize(routed) > routing.experts) choices.push_back({routing.experts, shared_weight(routing, scores)});
  for (const auto& [expert, share] : choices) {
    if (std::abs(share) < kLeastShare) continue;
    routed[expert].rows.push_back(row);
    routed[expert].shares.push_back(share);
  }
}

}  // namespace tailrace
