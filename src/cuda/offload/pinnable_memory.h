#pragma once

#include <cstddef>
#include <span>
#include <thread>
#include <vector>

namespace tailrace::cuda {

/// Host memory that is pinned a range at a time. The driver may hold up launches while it pins, so a thread commits
/// the memory in advance, which is most of that work.
class PinnableMemory {
 public:
  /// Returns at once. Throws OutOfMemoryError.
  explicit PinnableMemory(std::size_t bytes);
  PinnableMemory(const PinnableMemory&) = delete;
  PinnableMemory& operator=(const PinnableMemory&) = delete;
  /// No copy may be under way.
  ~PinnableMemory();

  std::byte* start() const { return memory_.data(); }
  /// A range that the driver refuses stays pageable, and its copies are slower.
  void pin(std::span<std::byte> range);

 private:
  std::span<std::byte> memory_;
  std::vector<std::byte*> pinned_;
  std::jthread committer_;
};

}  // namespace tailrace::cuda
