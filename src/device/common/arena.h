#pragma once

#include <cstddef>
#include <limits>

#include "base/arithmetic.h"
#include "base/error.h"
#include "device/batch.h"

namespace tailrace {

/// Deals out the parts of one allocation. With no memory it only adds up their size, so the same code can size a buffer
/// and then lay it out. What is taken from a copy is free again in the original.
class Arena {
 public:
  Arena() = default;
  explicit Arena(std::byte* memory, std::size_t capacity = std::numeric_limits<std::size_t>::max())
      : memory_(memory), capacity_(capacity) {}

  /// Throws InvalidArgumentError if there is no room.
  template <typename Element>
  Element* take(std::size_t count) {
    std::byte* part = memory_ == nullptr ? nullptr : memory_ + bytes_;
    bytes_ += round_up(count * sizeof(Element), kAlignment);
    if (bytes_ > capacity_) {
      throw InvalidArgumentError(concat("A step needs ", bytes_, " bytes of scratch memory, and has ", capacity_, "."));
    }
    return reinterpret_cast<Element*>(part);
  }

  Rows take_rows(DType type, int count, int width) {
    Rows rows{nullptr, type, count, width};
    rows.data = take<std::byte>(rows.bytes());
    return rows;
  }

  /// An arena of its own.
  Arena take_arena(std::size_t bytes) { return Arena(take<std::byte>(bytes), bytes); }

  std::size_t bytes() const { return bytes_; }

 private:
  /// That of a GPU's own allocations.
  static constexpr std::size_t kAlignment = 256;

  std::byte* memory_ = nullptr;
  std::size_t capacity_ = std::numeric_limits<std::size_t>::max();
  std::size_t bytes_ = 0;
};

/// The start of `buffer` as `count` rows of `width`. Throws InvalidArgumentError if it has no room for them.
inline Rows view(const Rows& buffer, int count, int width) {
  const Rows rows{buffer.data, buffer.type, count, width};
  if (rows.bytes() <= buffer.bytes()) return rows;
  throw InvalidArgumentError(concat("A layer was given ", count, " rows of ", width, " but has room for ", buffer.count,
                                    " of ", buffer.width, "."));
}

inline Rows first_rows(const Rows& buffer, int count) { return view(buffer, count, buffer.width); }

}  // namespace tailrace
