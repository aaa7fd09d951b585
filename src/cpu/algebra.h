#pragma once

#include <memory>
#include <string>

#include "base/thread_pool.h"
#include "device/algebra.h"

namespace tailrace::cpu {

/// The side of the square of a product's sums that one task makes.
inline constexpr int kProductTile = 192;

/// A run of parts and of columns.
struct JobCells {
  int first_part = 0;
  int end_part = 0;
  int first_column = 0;
  int end_column = 0;
};

struct AlgebraKernels {
  /// `tile` is `product` cut down to at most kProductTile rows and columns of sums.
  void (*add_tile)(const Product& tile);
  void (*run_cells)(const ColumnJob& job, const JobCells& cells);
};

extern const AlgebraKernels kAvx2Algebra;
extern const AlgebraKernels kAvx512Algebra;

std::unique_ptr<Algebra> create_algebra(const std::string& kernel_path, ThreadPool& pool);

}  // namespace tailrace::cpu
