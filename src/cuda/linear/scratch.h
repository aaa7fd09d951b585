#pragma once

#include "cuda/linear/kernels.h"
#include "cuda/linear/shortlist_shape.h"

namespace tailrace::cuda {

/// What the `linear` op works in.
struct LinearScratch {
  Numerics numerics;
  std::byte* normed = nullptr;
  /// Sums that still need adding up, a bias or gating.
  std::byte* sums = nullptr;
  std::size_t sums_bytes = 0;
  std::byte* unpacked = nullptr;
  Fp8Rows fp8_input;
  float* fp8_weight_scales = nullptr;
  std::byte* blas = nullptr;
  /// The head that has a rough copy, if one does.
  const PackedMatrix* head = nullptr;
  RoughHead rough_head;
};

LinearScratch carve_linear_scratch(Carver& carver, const CardLimits& card, const StepLimits& limits);

}  // namespace tailrace::cuda
