#pragma once

#include "cpu/weights.h"
#include "device/device.h"

namespace tailrace::cpu {

/// A Norm's values.
struct RowNorm {
  explicit RowNorm(const Norm& norm)
      : weights(values_of(*norm.weight)), biases(norm.bias ? values_of(*norm.bias) : nullptr), epsilon(norm.epsilon) {}

  const float* weights;
  /// Null for RMSNorm.
  const float* biases;
  float epsilon;
};

}  // namespace tailrace::cpu
