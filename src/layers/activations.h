#pragma once

#include <cstddef>
#include <span>

#include "device/device.h"

namespace tailrace {

/// What `allocate_together` takes for these rows.
std::size_t bytes_together(std::span<Rows* const> all);

/// Points each of `all` into one allocation.
Buffer allocate_together(Device& device, std::span<Rows* const> all);

/// The start of `buffer` as `count` rows of `width`. Throws InvalidArgumentError if it has no room for them.
Rows view(const Rows& buffer, int count, int width);

inline Rows first_rows(const Rows& buffer, int count) { return view(buffer, count, buffer.width); }

}  // namespace tailrace
