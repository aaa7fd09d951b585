#pragma once

#include <iomanip>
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

/// For building keys.
template <typename Value>
void append_bytes(std::string& key, const Value& value) {
  key.append(reinterpret_cast<const char*>(&value), sizeof value);
}

/// For messages: "5.21 GB".
inline std::string describe_bytes(double bytes) {
  if (bytes >= 1e9) return concat(std::fixed, std::setprecision(2), bytes / 1e9, " GB");
  return concat(std::fixed, std::setprecision(bytes >= 1e7 ? 0 : 2), bytes / 1e6, " MB");
}

}  // namespace tailrace
