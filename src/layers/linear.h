#pragma once

#include <memory>

#include "layers/sublayer.h"

namespace tailrace {

/// One GEMM of a sublayer: a matrix, and whatever LoRA adapters add to it.
class Linear {
 public:
  Linear(const MatrixSource& source, const SublayerSetup& setup);

  /// After any gating.
  int outputs() const { return matrix_->outputs(); }

  // Each of these two says that the function of its name will be called. `scratch` has the sublayer's own rows taken.
  void declare_project(Needs& needs, Arena scratch) const;
  void declare_add_to(Needs& needs) const;

  /// output = matrix * norm(residual).
  void project(const StepContext& step, const Rows& residual, const Norm& norm, const Rows& output) const;
  /// `project`, and the same for a matrix with few outputs.
  void project_with(const Linear& narrow, const StepContext& step, const Rows& residual, const Norm& norm,
                    const Rows& output, const Rows& narrow_output) const;
  /// Makes matrix * input this rank's term in `residual`.
  void add_to(const StepContext& step, const Rows& input, const Rows& residual) const;

 private:
  struct LoraBuffers {
    Rows normed;
    Rows addend;
    Rows up_addend;
  };

  LoraBuffers carve(Arena& scratch, int rows) const;

  DType activation_type_;
  std::shared_ptr<const Matrix> matrix_;
  /// Null if no adapter touches the matrix.
  std::shared_ptr<const LoraSet> lora_;
};

}  // namespace tailrace
