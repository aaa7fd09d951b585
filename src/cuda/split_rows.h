#pragma once

namespace tailrace::cuda {

/// The f32 sums of a split-K GEMM, for a kernel that adds them up as it reads its rows.
struct SplitRows {
  /// [splits, rows, width]. Null for rows that are already whole.
  const float* sums = nullptr;
  int splits = 0;
  int rows = 0;
  int width = 0;
  /// Null, or [width].
  const float* bias = nullptr;
  /// Null, or rows of the results' own type and width, which are added last.
  const void* addend = nullptr;
};

}  // namespace tailrace::cuda
