#include "layers/rope.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace tailrace {
namespace {

double scaled(double frequency, const RopeSettings& rope) {
  if (rope.scaling == RopeScaling::linear) return frequency / rope.factor;
  if (rope.scaling != RopeScaling::llama3) return frequency;
  const double turns = frequency * rope.original_length / (2 * std::numbers::pi);
  const double kept = std::clamp((turns - rope.slow_turns) / (rope.fast_turns - rope.slow_turns), 0.0, 1.0);
  return frequency * (kept + (1 - kept) / rope.factor);
}

}  // namespace

int RopeSettings::context_limit() const {
  if (scaling != RopeScaling::linear && scaling != RopeScaling::dynamic) return trained_length;
  return static_cast<int>(std::min<double>(trained_length * factor, kMaxContext));
}

std::vector<float> RopeSettings::frequencies() const {
  std::vector<float> table(dimensions / 2);
  for (int pair = 0; pair < dimensions / 2; ++pair) {
    table[pair] = static_cast<float>(scaled(std::pow(base, -2.0 * pair / dimensions), *this));
  }
  return table;
}

float RopeSettings::log2_stretch(int prompt_length) const {
  // A lone pair turns at the same rate under any base.
  if (scaling != RopeScaling::dynamic || prompt_length <= trained_length || dimensions <= 2) return 0;
  const double growth = factor * prompt_length / trained_length - (factor - 1);
  return static_cast<float>(std::log2(growth) * dimensions / (dimensions - 2));
}

}  // namespace tailrace
