#pragma once

#include <vector>

#include "device/experts.h"
#include "layers/decoder_spec.h"

namespace tailrace {

/// A layer's experts. Every such layer of a decoder has the same routing and widths.
struct ExpertsSpec {
  Routing routing;
  /// An output for each expert, then one for any shared expert's gate.
  MatrixSource router;
  /// The experts from `first` on. Each list's matrices agree in shape and format.
  int first = 0;
  std::vector<MatrixSource> gate_ups;
  std::vector<MatrixSource> downs;
  /// An expert that every row takes. Without slices there is none.
  MatrixSource shared_gate_up;
  MatrixSource shared_down;
};

/// A down projection that shows how a whole layer's MLP is stored: its own, or its first expert's.
inline const MatrixSource& typical_down(const MlpSpec& mlp) {
  return mlp.experts && !mlp.experts->downs.empty() ? mlp.experts->downs.front() : mlp.down;
}

}  // namespace tailrace
