#pragma once

#include <cstdint>
#include <vector>

#include "device/attention.h"

namespace tailrace {

enum class RopeScaling : std::uint8_t {
  none,
  /// Positions are divided by the factor.
  linear,
  /// The base grows with a prompt longer than the trained length.
  dynamic,
  /// Slow pairs are divided by the factor, fast pairs stay, and those between are blended.
  llama3,
};

struct RopeSettings {
  RopePairing pairing = RopePairing::half_split;
  /// The leading dimensions of a head that turn.
  int dimensions = 0;
  double base = 10000;
  RopeScaling scaling = RopeScaling::none;
  double factor = 1;
  /// The context before any scaling.
  int trained_length = 0;
  /// llama3: the turns within the trained length below which a pair is slow, and above which it is fast.
  double slow_turns = 0;
  double fast_turns = 0;

  /// Radians a position, for each pair.
  std::vector<float> frequencies() const;

  /// A request's `BatchSequence::rope_log2_stretch`, fixed for its life. Cached pages suit only equal stretches.
  float log2_stretch(int prompt_length) const;
};

}  // namespace tailrace
