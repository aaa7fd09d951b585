#pragma once

#include <string>
#include <string_view>

#include "base/error.h"

namespace tailrace {

/// "a, b, c", with each item as a stream would print it.
template <typename Range>
std::string join(const Range& items, std::string_view separator = ", ") {
  std::string text;
  std::string_view before;
  for (const auto& item : items) {
    text += concat(before, item);
    before = separator;
  }
  return text;
}

inline std::string ascii_lower(std::string text) {
  for (char& letter : text) {
    if (letter >= 'A' && letter <= 'Z') letter = static_cast<char>(letter - 'A' + 'a');
  }
  return text;
}

}  // namespace tailrace
