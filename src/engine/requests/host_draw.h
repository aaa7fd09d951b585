#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "device/sampling.h"

namespace tailrace {

/// What a draw reads, in host memory.
struct DrawInputs {
  std::span<const float> logits;
  SampleRow row;
  /// The sequence so far.
  std::span<const std::int32_t> tokens;
  std::span<const LogitBias> biases;
  /// Or null.
  const std::uint32_t* mask = nullptr;
};

/// Log-probabilities after every penalty and filter, so those of a greedy draw are 0.
struct HostDraw {
  TokenLogprob chosen;
  /// Best first, and none that could not be drawn.
  std::vector<TokenLogprob> top{};
};

/// Draws as a device would, unless one has: then `drawn` is its token. The chosen token may be kAllTokensBanned.
HostDraw draw_on_host(const DrawInputs& inputs, int top_count, std::int32_t drawn = -1);

}  // namespace tailrace
