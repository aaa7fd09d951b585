#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "base/byte_source.h"

namespace tailrace {

struct ByteRange {
  const ByteSource* source = nullptr;
  std::uint64_t offset = 0;
  std::uint64_t bytes = 0;
};

/// Brings the ranges' mapped pages into memory, in file order and with many reads under way. Bytes that several ranges
/// hold count once. `progress` is called on this thread at least once; what it throws ends the reading and is passed
/// on.
void read_ahead(std::vector<ByteRange> ranges,
                const std::function<void(std::uint64_t bytes_read, std::uint64_t bytes_in_all)>& progress);

}  // namespace tailrace
