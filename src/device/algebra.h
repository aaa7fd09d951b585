#pragma once

#include <variant>

#include "device/common/column_jobs.h"
#include "device/common/rounding_jobs.h"

namespace tailrace {

/// sums += factor * transpose(left) * right.
struct PanelGemm {
  Panel left;
  Panel right;
  Panel sums;
  float factor = 1;
  /// Sums below the diagonal are then undefined.
  bool upper_only = false;
};

using ColumnJob = std::variant<Clear, Gather, Mirror, Transpose, WeighRows, InverseRms, SumColumns, Substitute,
                               RoundingErrors, ChooseGrids, RoundWithFeedback, PackLevels>;

/// The f32 arithmetic that quantising needs. Its work keeps order with its device's, which it must not outlive.
class Algebra {
 public:
  virtual ~Algebra() = default;

  virtual void add_gemm(const PanelGemm& gemm) = 0;
  virtual void run(const ColumnJob& job) = 0;
};

}  // namespace tailrace
