#pragma once

#include <memory>

#include "device/device.h"
#include "layers/decoder_spec.h"
#include "layers/placement.h"

namespace tailrace {

/// The pre-norm gated MLP: down(silu(gate) * up).
class Mlp {
 public:
  Mlp(const DecoderSpec& spec, int layer, const Placement& placement, WeightLoader& loader);

  /// `gated` is scratch.
  void add_to(const Rows& residual, const Rows& gated) const;
  void list_matrices(int rows, std::vector<MatrixUse>& uses) const;

 private:
  Placement placement_;
  Norm norm_;
  std::shared_ptr<const Matrix> gate_up_;
  std::shared_ptr<const Matrix> down_;
};

}  // namespace tailrace
