#pragma once

#include <string>
#include <vector>

#include "base/error.h"

namespace tailrace {

/// A checkpoint's faults, for a caller that wants them all rather than the first.
using Problems = std::vector<std::string>;

/// Runs `check`, and returns whether it passed. With `problems`, a CheckpointError is listed there instead of thrown,
/// unless it repeats the last.
template <typename Check>
bool passes(Problems* problems, const Check& check) {
  try {
    check();
    return true;
  } catch (const CheckpointError& error) {
    if (problems == nullptr) throw;
    if (problems->empty() || problems->back() != error.what()) problems->emplace_back(error.what());
    return false;
  }
}

}  // namespace tailrace
