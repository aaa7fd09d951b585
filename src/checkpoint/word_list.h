#pragma once

#include <algorithm>
#include <string_view>

namespace tailrace {

/// `words` has a space before and after each.
inline bool is_among(std::string_view words, std::string_view word) {
  for (std::size_t start = 1, end = 0; start < words.size(); start = end + 1) {
    end = std::min(words.find(' ', start), words.size());
    if (words.substr(start, end - start) == word) return true;
  }
  return false;
}

}  // namespace tailrace
