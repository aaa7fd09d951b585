#include "layers/rope.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace tailrace {
namespace {

/// The share of a pair's frequency that YaRN leaves as it is.
double kept_by_yarn(int pair, const RopeSettings& rope) {
  const auto pair_that_makes = [&](double rotations) {
    return rope.dimensions * std::log(rope.original_length / (rotations * 2 * std::numbers::pi)) /
           (2 * std::log(rope.base));
  };
  const double fast = pair_that_makes(rope.fast_rotations);
  const double slow = pair_that_makes(rope.slow_rotations);
  const double first = std::max(rope.whole_pairs ? std::floor(fast) : fast, 0.0);
  const double last = std::min(rope.whole_pairs ? std::ceil(slow) : slow, rope.dimensions - 1.0);
  return 1 - std::clamp((pair - first) / (last == first ? 0.001 : last - first), 0.0, 1.0);
}

double kept_by_llama3(double frequency, const RopeSettings& rope) {
  const double rotations = frequency * rope.original_length / (2 * std::numbers::pi);
  return std::clamp((rotations - rope.slow_rotations) / (rope.fast_rotations - rope.slow_rotations), 0.0, 1.0);
}

double frequency_of(int pair, const RopeSettings& rope) {
  const double frequency = std::pow(rope.base, -2.0 * pair / rope.dimensions);
  if (rope.scaling == RopeScaling::linear) return frequency / rope.factor;
  if (rope.scaling != RopeScaling::llama3 && rope.scaling != RopeScaling::yarn) return frequency;
  const double kept = rope.scaling == RopeScaling::yarn ? kept_by_yarn(pair, rope) : kept_by_llama3(frequency, rope);
  return frequency * (kept + (1 - kept) / rope.factor);
}

}  // namespace

int RopeSettings::context_limit() const {
  if (scaling == RopeScaling::yarn)
    return static_cast<int>(std::clamp<double>(original_length * factor, trained_length, kMaxContext));
  if (scaling != RopeScaling::linear && scaling != RopeScaling::dynamic) return trained_length;
  return static_cast<int>(std::min<double>(trained_length * factor, kMaxContext));
}

std::vector<float> RopeSettings::frequencies(bool is_long) const {
  std::vector<float> table(dimensions / 2);
  for (int pair = 0; pair < dimensions / 2 - still_pairs; ++pair) {
    const double divisor = scaling == RopeScaling::long_rope ? (is_long ? long_factors : short_factors)[pair] : 1;
    table[pair] = static_cast<float>(frequency_of(pair, *this) / divisor);
  }
  return table;
}

float RopeSettings::log2_stretch(int prompt_length) const {
  if (scaling == RopeScaling::long_rope) return prompt_length > original_length ? -1 : 0;
  // A lone pair rotates at the same rate under any base.
  if (scaling != RopeScaling::dynamic || prompt_length <= trained_length || dimensions <= 2) return 0;
  const double growth = factor * prompt_length / trained_length - (factor - 1);
  return static_cast<float>(std::log2(growth) * dimensions / (dimensions - 2));
}

}  // namespace tailrace
