#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>

#include "base/error.h"

namespace tailrace {

/// Read-only bytes that hold tensors: a file, or memory. Safe to use from many threads.
class ByteSource {
 public:
  virtual ~ByteSource() = default;

  /// For messages: a file's path.
  virtual const std::string& name() const = 0;
  virtual std::uint64_t size() const = 0;

  /// Fills `destination` from `offset`, or throws CheckpointError.
  virtual void read(std::uint64_t offset, std::span<std::byte> destination) const = 0;

  /// All the bytes, valid while this object lives. A file is mapped on the first call.
  virtual std::span<const std::byte> map() const = 0;

  /// Lets mapped bytes that will not be needed soon leave this process's memory. They stay readable.
  virtual void release(std::uint64_t /*offset*/, std::uint64_t /*bytes*/) const {}

  /// Text that is the same in any process until the bytes change. Empty if they do not outlast this one.
  virtual std::string identity() const { return {}; }

 protected:
  void check_range(std::uint64_t offset, std::uint64_t count) const {
    if (offset > size() || count > size() - offset) {
      throw CheckpointError(
          concat("Cannot read ", count, " bytes at byte ", offset, " of ", name(), ", which has ", size(), "."));
    }
  }
};

}  // namespace tailrace
