#pragma once

#include <memory>

#include "device/device.h"
#include "layers/adapter.h"
#include "layers/decoder_spec.h"
#include "layers/placement.h"

namespace tailrace {

/// What every layer's attention is given in one step.
struct AttentionStep {
  const Batch& batch;
  KvCache& cache;
  const Rope& rope;
  /// Scratch rows.
  Rows qkv;
  Rows attended;
};

/// Pre-norm causal self-attention.
class Attention {
 public:
  Attention(const DecoderSpec& spec, int layer, const Placement& placement, WeightLoader& loader);

  /// Leaves this rank's term in `residual`, as `Placement::begin_term` has it.
  void write_term(const Rows& residual, const AttentionStep& step, const AdapterStep& adapted) const;
  void list_matrices(int rows, std::vector<MatrixUse>& uses) const;

 private:
  Placement placement_;
  int layer_;
  Norm norm_;
  std::shared_ptr<const Matrix> qkv_;
  std::shared_ptr<const Matrix> output_;
  /// Null without head norms.
  std::shared_ptr<const Vector> query_norm_;
  std::shared_ptr<const Vector> key_norm_;
  Adapter qkv_adapter_;
  Adapter output_adapter_;
};

}  // namespace tailrace
