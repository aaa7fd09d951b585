#pragma once

#include <algorithm>
#include <cmath>

#include "device/weights.h"

namespace tailrace::cpu {

/// One output of a gated matrix. NaN stays NaN.
inline float join_gate(Gating gating, float gate, float up) {
  const auto times_sigmoid = [](float x, float argument) { return x / (1 + std::exp(-argument)); };
  switch (gating) {
    case Gating::gelu_tanh:
      // (1 + tanh(y)) / 2 is sigmoid(2 y).
      return times_sigmoid(gate, gate * (1.59576912F + 0.0713548163F * gate * gate)) * up;
    case Gating::clamped:
      gate = std::min(gate, 7.0F);
      return times_sigmoid(gate, 1.702F * gate) * (std::clamp(up, -7.0F, 7.0F) + 1);
    case Gating::silu:
      break;
  }
  return times_sigmoid(gate, gate) * up;
}

}  // namespace tailrace::cpu
