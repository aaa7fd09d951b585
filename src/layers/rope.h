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
  /// Each frequency is divided by a factor from one list in short sequences, and from another in long ones.
  long_rope,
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
  /// long_rope: the factors of a sequence within `original_length`, and of a longer one.
  std::vector<double> short_factors = {};
  std::vector<double> long_factors = {};
  /// These two are as in `Rope`. `axes` is empty without M-RoPE.
  float amplitude = 1;
  std::vector<std::int32_t> axes = {};
  /// The last so many pairs have a frequency of zero.
  int still_pairs = 0;

  /// The longest sequence that these settings provide for.
  int context_limit() const;

  /// Radians a position, for each pair.
  std::vector<float> frequencies(bool is_long = false) const;

  /// The `BatchSequence::rope_log2_stretch` of a sequence that starts with so many tokens. Cached pages suit only equal
  /// stretches. A negative one stands for the long frequencies.
  float log2_stretch(int prompt_length) const;
  /// Past this length a sequence must start again, with the stretch of its new length. 0: none need.
  int restart_length() const { return scaling == RopeScaling::long_rope ? original_length : 0; }
};

}  // namespace tailrace
