#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "base/stored_tensor.h"
#include "engine/requests/request.h"

namespace tailrace {

enum class Packing : std::uint8_t {
  awq,
  /// Always symmetric, and in the inputs' own order.
  gptq,
  /// Nothing is rounded: the scaled weights are kept as f32, to show that scaling alone changes nothing.
  none,
};

struct Recipe {
  Packing packing = Packing::awq;
  /// 32, 64 or 128, and it divides the inputs of every linear in the decoder's layers.
  int group_size = 128;
  /// Every zero point is 8.
  bool symmetric = false;
  /// It becomes the type in which the result runs by default.
  DType scale_type = DType::f16;
};

/// A prompt, valid as a request's is. All of its tokens are calibrated on.
struct CalibrationSample {
  std::vector<std::int32_t> tokens;
  std::vector<ImageSpan> images;
};

using NamedTensors = std::map<std::string, StoredTensor>;

}  // namespace tailrace
