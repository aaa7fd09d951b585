#pragma once

#include <cstdint>

namespace tailrace::cpu {

struct LogitSummary {
  /// The lowest id among those with the largest logit, or kNonFiniteLogits.
  std::int32_t best = 0;
  /// The sum of exp(logit - largest logit).
  float mass = 0;
};

/// The pass over the vocabulary that every row needs, and so the one that a kernel path supplies.
using SummarizeLogits = LogitSummary (*)(const float* logits, int count);

}  // namespace tailrace::cpu
