#pragma once

#include <cstdint>

#include "cuda/runtime.h"

namespace tailrace::cuda {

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

SamplerScratch carve_sampler_scratch(Carver& carver, const StepLimits& limits);

void sample(Launcher& launcher, const SamplerScratch& scratch, const Rows& logits, const Batch& batch,
            const Sampling& sampling);

}  // namespace tailrace::cuda
