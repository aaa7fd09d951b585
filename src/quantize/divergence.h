#pragma once

#include <span>

namespace tailrace {

struct Divergence {
  /// KL(first || second), in nats.
  double kl = 0;
  bool same_best = false;
};

/// Of the distributions behind two equally long rows of finite logits.
Divergence divergence(std::span<const float> first, std::span<const float> second);

}  // namespace tailrace
