#include "cpu/plain/wide_pages.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace tailrace::cpu {
namespace {

float* wide_key(const WideHead& head, int token) {
  return reinterpret_cast<float*>(head.page(token)) + std::ptrdiff_t{token % kPageTokens} * head.layer.key_dim;
}

float* wide_value(const WideHead& head, int token) {
  return wide_key(head, token) + std::ptrdiff_t{head.layer.units_a_head() - 1} * kPageTokens * head.layer.key_dim;
}

}  // namespace

void PlainWideOps::store(const WideHead& head, int token, const float* key, const float* value, int /*thread*/) const {
  std::copy_n(key, head.layer.key_dim, wide_key(head, token));
  if (value != nullptr) std::copy_n(value, head.layer.key_dim, wide_value(head, token));
}

void PlainWideOps::attend_run(const WideHead& head, std::span<const WideQuery> queries, int /*thread*/) const {
  const WideLayer& layer = head.layer;
  for (const WideQuery& query : queries) {
    std::vector<double> scores(query.visible);
    for (int token = 0; token < query.visible; ++token) {
      scores[token] = std::inner_product(query.head, query.head + layer.key_dim, wide_key(head, token), 0.0) *
                      layer.paged.score_scale;
    }
    const double largest = *std::ranges::max_element(scores);
    std::vector<double> sums(layer.value_dim());
    double mass = 0;
    for (int token = 0; token < query.visible; ++token) {
      const double weight = std::exp(scores[token] - largest);
      const float* value = wide_value(head, token);
      for (std::size_t i = 0; i < sums.size(); ++i) sums[i] += weight * value[i];
      mass += weight;
    }
    std::ranges::transform(sums, query.result, [=](double sum) { return static_cast<float>(sum / mass); });
  }
}

}  // namespace tailrace::cpu
