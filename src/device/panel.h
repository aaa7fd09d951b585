#pragma once

#include <cstdint>

#include "base/arithmetic.h"
#include "device/batch.h"

namespace tailrace {

/// A view of an f32 matrix in device memory, whose rows lie `stride` values apart.
struct Panel {
  float* data = nullptr;
  int rows = 0;
  int columns = 0;
  std::int64_t stride = 0;

  static Panel of(const Rows& rows) { return {static_cast<float*>(rows.data), rows.count, rows.width, rows.width}; }

  TAILRACE_HOST_DEVICE float* at(int row, int column) const { return data + row * stride + column; }

  Panel row_span(int first, int count) const { return {at(first, 0), count, columns, stride}; }
  Panel column_span(int first, int count) const { return {at(0, first), rows, count, stride}; }
  /// One column.
  Panel diagonal() const { return {data, rows, 1, stride + 1}; }
};

}  // namespace tailrace
