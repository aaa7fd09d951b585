#pragma once

#include <cstdint>

#include "device/common/arena.h"
#include "device/needs.h"

namespace tailrace::cuda {

/// The logits that one block scans.
inline constexpr int kSliceTokens = 4096;

/// What one block found in its slice of a row of logits.
struct SliceSummary {
  float largest;
  /// Of exp(logit - largest). Not a number if any logit is not finite.
  float mass;
  /// The best token after penalties and biases, as `ranked` packs it.
  std::uint64_t best;
};

struct SamplerScratch {
  /// [rows, vocabulary]: the logits after penalties and biases, for rows that have some and draw at random.
  float* adjusted = nullptr;
  SliceSummary* summaries = nullptr;
};

inline SamplerScratch carve_sampler_scratch(Arena& arena, const Needs& needs) {
  const std::size_t rows = needs.sample_rows;
  return {arena.take<float>(rows * needs.vocabulary),
          arena.take<SliceSummary>(rows * ceil_div(needs.vocabulary, kSliceTokens))};
}

}  // namespace tailrace::cuda
