#pragma once

#include <cstdint>
#include <vector>

#include "device/attention.h"

namespace tailrace {

inline constexpr int kMaxContext = 1 << 30;
inline constexpr double kMaxRopeFactor = 1e6;

enum class RopeScaling : std::uint8_t {
  none,
  /// Positions are divided by the factor.
  linear,
  /// The base grows with a prompt longer than the trained length.
  dynamic,
  /// Slow pairs are divided by the factor, fast pairs stay, and those between are blended.
  llama3,
  /// As llama3, but blended by the pair's index, and with an amplitude.
  yarn,
};

struct RopeSettings {
  RopePairing pairing = RopePairing::half_split;
  /// The leading dimensions of a head that RoPE rotates.
  int dimensions = 0;
  double base = 10000;
  RopeScaling scaling = RopeScaling::none;
  double factor = 1;
  /// The config's count of positions, which linear and dynamic scaling extend.
  int trained_length = 0;
  /// llama3: a pair is slow below the first count of rotations in `original_length` positions, and fast above the
  /// second.
  int original_length = 0;
  double slow_rotations = 0;
  double fast_rotations = 0;
  /// yarn: whether the blend starts and ends at whole pairs.
  bool whole_pairs = true;
  /// These two are as in `Rope`. `axes` is empty without M-RoPE.
  float amplitude = 1;
  std::vector<std::int32_t> axes = {};
  /// The last so many pairs have a frequency of zero.
  int still_pairs = 0;

  /// The longest sequence that these settings provide for.
  int context_limit() const;

  /// Radians a position, for each pair.
  std::vector<float> frequencies() const;

  /// A request's `BatchSequence::rope_log2_stretch`, fixed for its life. Cached pages suit only equal stretches.
  float log2_stretch(int prompt_length) const;
};

}  // namespace tailrace
