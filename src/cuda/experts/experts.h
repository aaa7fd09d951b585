#pragma once

#include "cuda/experts/kernels.h"
#include "cuda/gpu_queue.h"

namespace tailrace::cuda {

class GpuExperts final : public ExpertOps {
 public:
  explicit GpuExperts(GpuQueue& queue) : queue_(queue) {}

  /// Its memory is zero.
  void use_scratch(const Arena& scratch, DType compute_type) {
    scratch_ = scratch;
    compute_type_ = compute_type;
  }

  void mix(const Rows& residual, const ExpertSet& set, const MixOptions& options) override;
  void log_routes(const Batch& batch, const ExpertSet& set, const Rows& scores, const RouteLog& log,
                  int first_column) override;

 private:
  /// `spare` has a row for each pair, as wide as the input.
  void multiply(const Mixture& mixture, GroupedGemm gemm, const Rows& spare);

  GpuQueue& queue_;
  TensorMaps tensor_maps_;
  Arena scratch_;
  DType compute_type_ = DType::f16;
};

}  // namespace tailrace::cuda
