#pragma once

#include "quantize/workbench.h"

namespace tailrace {

/// What the calibration tokens tell of one linear's inputs X, as the quantised model gives them.
struct Statistics {
  Statistics(Workbench& bench, int inputs) : moments(bench.zeros(inputs, inputs)), magnitudes(bench.zeros(1, inputs)) {}

  void add(Workbench& bench, const Panel& inputs) const {
    bench.add_gemm({.left = inputs, .right = inputs, .sums = moments, .upper_only = true});
    bench.run(SumColumns{inputs, {}, magnitudes.data});
  }

  /// transpose(X) X. Only its upper triangle is kept up.
  OwnedPanel moments;
  /// Each input's sum of magnitudes.
  OwnedPanel magnitudes;
  /// transpose(X) E, [inputs, outputs], where E is what the linear's unrounded results lack of the original model's.
  OwnedPanel pull;
};

}  // namespace tailrace
