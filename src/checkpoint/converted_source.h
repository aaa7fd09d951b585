#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>

#include "base/stored_tensor.h"

namespace tailrace {

/// Gives the 32 bits that element `index` of `elements` becomes.
using Conversion = std::function<std::uint32_t(const std::byte* elements, DType type, std::size_t index)>;

/// `stored` with each element converted as it is read. `type` has 32 bits, and `label` tells conversions apart in
/// caches.
StoredTensor converted(const StoredTensor& stored, DType type, Conversion conversion, std::string label);

}  // namespace tailrace
