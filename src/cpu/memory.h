#pragma once

#include <cstddef>

#include "device/device.h"

namespace tailrace::cpu {

/// Memory straight from the system, which commits each page when it is first written. Throws OutOfMemoryError.
Buffer allocate_pages(std::size_t bytes);

inline float* row_of(const Rows& rows, int row) { return static_cast<float*>(rows.slice(row, 1).data); }

}  // namespace tailrace::cpu
