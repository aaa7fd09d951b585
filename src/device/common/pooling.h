// The arithmetic of pooling and of heads, for every device.
#pragma once

#include <cmath>

#include "device/encoder.h"

namespace tailrace {

/// The tokens of a text that one kind of pooling reads, and their weights.
struct PooledTokens {
  int first;
  int end;
  Pooling pooling;

  TAILRACE_HOST_DEVICE PooledTokens(const PackedText& text, Pooling kind)
      : first(kind == Pooling::last ? text.end_pooled - 1 : text.first_pooled),
        end(kind == Pooling::first ? text.first_pooled + 1 : text.end_pooled),
        pooling(kind) {}

  TAILRACE_HOST_DEVICE float nothing() const { return pooling == Pooling::max ? -INFINITY : 0; }

  /// Of two partial results. A NaN stays, so that it is reported.
  TAILRACE_HOST_DEVICE float join(float some, float others) const {
    if (pooling != Pooling::max) return some + others;
    return some > others || std::isnan(some) ? some : others;
  }

  TAILRACE_HOST_DEVICE float weight(int token) const {
    return pooling == Pooling::weighted_mean ? static_cast<float>(token + 1) : 1;
  }

  TAILRACE_HOST_DEVICE float divisor() const {
    const auto count = static_cast<float>(end - first);
    if (pooling == Pooling::weighted_mean) return count * static_cast<float>(first + end + 1) / 2;
    return pooling == Pooling::max ? 1 : pooling == Pooling::root_mean ? std::sqrt(count) : count;
  }
};

TAILRACE_HOST_DEVICE inline float apply_head_activation(HeadActivation activation, float x) {
  switch (activation) {
    case HeadActivation::tanh:
      return std::tanh(x);
    case HeadActivation::relu:
      return x < 0 ? 0 : x;
    case HeadActivation::gelu:
      return x * (1 + std::erf(x / std::sqrt(2.0F))) / 2;
    case HeadActivation::sigmoid:
      return 1 / (1 + std::exp(-x));
    case HeadActivation::none:
      break;
  }
  return x;
}

}  // namespace tailrace
