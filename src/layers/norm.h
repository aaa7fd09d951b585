#pragma once

#include <memory>
#include <optional>

#include "base/stored_tensor.h"
#include "device/device.h"

namespace tailrace {

/// RMSNorm, or LayerNorm if it has a bias.
struct NormSpec {
  StoredTensor weight;
  std::optional<StoredTensor> bias = {};
  float epsilon = 0;
  /// The checkpoint's tensor of that name holds `weight` less one.
  bool stored_less_one = false;
};

inline std::shared_ptr<const Vector> add_if_stored(const std::optional<StoredTensor>& tensor, WeightList& weights) {
  return tensor ? weights.add_vector(*tensor) : nullptr;
}

/// Without a spec it has no weight.
inline Norm add_norm(const std::optional<NormSpec>& spec, WeightList& weights) {
  if (!spec) return {};
  return {weights.add_vector(spec->weight), spec->epsilon, add_if_stored(spec->bias, weights)};
}

}  // namespace tailrace
