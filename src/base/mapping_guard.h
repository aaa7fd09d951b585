#pragma once

#include <cstddef>

namespace tailrace {

/// Reading a mapped page that its file has lost, or that the storage cannot deliver, raises SIGBUS. While a guard
/// lives, such a read turns its whole mapping into zeros and goes on. Every other SIGBUS goes to the host program's
/// handler.
class MappingGuard {
 public:
  MappingGuard(void* start, std::size_t bytes);
  MappingGuard(const MappingGuard&) = delete;
  MappingGuard& operator=(const MappingGuard&) = delete;
  ~MappingGuard();

  /// Whether the mapping has turned into zeros.
  bool has_failed() const;

  /// Gets ahead of any handler that the host program has installed since the last call.
  static void take_first_place();

  struct Range;

 private:
  Range* range_;
};

}  // namespace tailrace
