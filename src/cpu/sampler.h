#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "cpu/logit_summary.h"
#include "device/batch.h"
#include "device/common/token_choice.h"

namespace tailrace::cpu {

/// One thread's means of choosing tokens by the rules of device/sampling.h.
class Sampler {
 public:
  static std::size_t bytes(int vocabulary) { return TokenChoice::bytes(vocabulary); }

  Sampler(int vocabulary, SummarizeLogits summarize) : summarize_(summarize), choice_(vocabulary) {}

  /// Chooses for row `index` of `sampling`.
  void sample(std::span<const float> logits, const Batch& batch, const Sampling& sampling, int index);

 private:
  std::int32_t choose(std::span<const float> logits, std::int32_t best, const Batch& batch, const Sampling& sampling,
                      const SampleRow& row);

  SummarizeLogits summarize_;
  TokenChoice choice_;
};

}  // namespace tailrace::cpu
