#pragma once

#include <memory>
#include <string>

#include "base/thread_pool.h"
#include "device/algebra.h"

namespace tailrace::cpu {

/// The side of the square of a GEMM's output that one task makes.
inline constexpr int kGemmTile = 192;

/// A run of parts and of columns.
struct JobCells {
  int first_part = 0;
  int end_part = 0;
  int first_column = 0;
  int end_column = 0;
};

struct AlgebraKernels {
  /// `tile` is a part of a GEMM, with at most kGemmTile rows and columns of sums.
  void (*add_tile)(const PanelGemm& tile);
  void (*run_cells)(const ColumnJob& job, const JobCells& cells);
};

extern const AlgebraKernels kAvx2Algebra;
extern const AlgebraKernels kAvx512Algebra;

std::unique_ptr<Algebra> create_algebra(const std::string& kernel_path, ThreadPool& pool);

}  // namespace tailrace::cpu
