#pragma once

#include <memory>

#include "device/device.h"
#include "layers/adapter.h"
#include "layers/decoder_spec.h"
#include "layers/placement.h"

namespace tailrace {

/// The pre-norm gated MLP: down(silu(gate) * up).
class Mlp {
 public:
  Mlp(const DecoderSpec& spec, int layer, const Placement& placement, WeightLoader& loader);

  /// Leaves this rank's term in `residual`, as `Placement::begin_term` has it. `gated` is scratch.
  void write_term(const Rows& residual, const Rows& gated, const AdapterStep& adapted) const;
  void list_matrices(int rows, std::vector<MatrixUse>& uses) const;

 private:
  Placement placement_;
  Norm norm_;
  std::shared_ptr<const Matrix> gate_up_;
  std::shared_ptr<const Matrix> down_;
  Adapter gate_adapter_;
  Adapter up_adapter_;
  Adapter down_adapter_;
};

}  // namespace tailrace
