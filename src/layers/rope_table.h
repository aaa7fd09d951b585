#pragma once

#include <bit>
#include <cstdint>
#include <vector>

#include "layers/rope.h"

namespace tailrace {

/// What a `Rope` reads from a device's memory: the frequencies, then any axes.
class RopeTable {
 public:
  explicit RopeTable(const RopeSettings& settings)
      : rope_{.pairing = settings.pairing, .dimensions = settings.dimensions, .amplitude = settings.amplitude} {
    for (const float frequency : settings.frequencies()) words_.push_back(std::bit_cast<std::int32_t>(frequency));
    words_.insert(words_.end(), settings.axes.begin(), settings.axes.end());
  }

  const std::vector<std::int32_t>& words() const { return words_; }

  /// `copy` is a device's copy of the words.
  Rope over(const void* copy) const {
    Rope rope = rope_;
    const int pairs = rope.dimensions / 2;
    rope.frequencies = static_cast<const float*>(copy);
    if (std::ssize(words_) > pairs) rope.axes = static_cast<const std::int32_t*>(copy) + pairs;
    return rope;
  }

 private:
  Rope rope_;
  std::vector<std::int32_t> words_;
};

}  // namespace tailrace
