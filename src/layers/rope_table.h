#pragma once

#include <bit>
#include <cstdint>
#include <vector>

#include "layers/rope.h"

namespace tailrace {

/// What a `Rope` reads from a device's memory: the frequencies, those of long sequences, then any axes.
class RopeTable {
 public:
  explicit RopeTable(const RopeSettings& settings)
      : rope_{.pairing = settings.pairing, .dimensions = settings.dimensions, .amplitude = settings.amplitude} {
    for (const bool is_long : {false, true}) {
      for (const float value : settings.frequencies(is_long)) words_.push_back(std::bit_cast<std::int32_t>(value));
    }
    words_.insert(words_.end(), settings.axes.begin(), settings.axes.end());
  }

  const std::vector<std::int32_t>& words() const { return words_; }

  /// `copy` is a device's copy of the words.
  Rope over(const void* copy) const {
    Rope rope = rope_;
    rope.frequencies = static_cast<const float*>(copy);
    if (std::ssize(words_) > rope.dimensions) rope.axes = static_cast<const std::int32_t*>(copy) + rope.dimensions;
    return rope;
  }

 private:
  Rope rope_;
  std::vector<std::int32_t> words_;
};

}  // namespace tailrace
