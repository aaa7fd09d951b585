#pragma once

#include <sstream>
#include <string>

#include "tailrace/error.h"

namespace tailrace {

/// Joins its arguments as a stream would print them.
template <typename... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

}  // namespace tailrace
