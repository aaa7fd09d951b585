#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "cpu/logit_summary.h"
#include "device/batch.h"
#include "device/sampling.h"

namespace tailrace::cpu {

/// One thread's means of choosing tokens by the rules of device/sampling.h.
class Sampler {
 public:
  static std::size_t bytes(int vocabulary);

  Sampler(int vocabulary, SummarizeLogits summarize);

  /// Chooses for row `index` of `sampling`.
  void sample(std::span<const float> logits, const Batch& batch, const Sampling& sampling, int index);

 private:
  struct Candidate {
    float score;
    std::int32_t token;

    /// The better comes first, and of equals the lower id.
    bool operator<(const Candidate& other) const {
      return score > other.score || (score == other.score && token < other.token);
    }
  };

  std::int32_t choose(std::span<const float> logits, std::int32_t best, const Batch& batch, const Sampling& sampling,
                      const SampleRow& row);
  void penalize(std::span<const float> logits, const Batch& batch, const SampleRow& row);
  std::int32_t draw(std::span<const float> logits, float largest, const SampleRow& row);
  void list_candidates(std::span<const float> scores);
  void drop_below(float score);
  float top_p_threshold(float top_p);

  SummarizeLogits summarize_;
  std::vector<float> adjusted_;
  /// All zero between calls.
  std::vector<std::int32_t> counts_;
  std::vector<Candidate> candidates_;
};

}  // namespace tailrace::cpu
