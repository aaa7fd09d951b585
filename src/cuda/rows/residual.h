#pragma once

#include "cuda/gpu_queue.h"
#include "device/residual.h"

namespace tailrace::cuda {

class GpuResidualOps final : public ResidualOps {
 public:
  explicit GpuResidualOps(GpuQueue& queue) : queue_(queue) {}

  void add_normed(const Rows& term, const NormedSum& how, const Rows& sum) override;
  void cap_logits(const Rows& logits, float cap) override;
  void copy_columns(const Rows& from, int from_column, const Rows& to, int to_column, int columns) override;
  void gate_columns(const Rows& gates, const Rows& table, int first_column, const Rows& output) override;
  void replace_embedding_rows(const Batch& batch, int token, BatchRow* rows) override;
  void grow_queries(const Rows& qkv, int columns, const BatchRow* rows, const QueryGrowth& growth) override;
  void find_mean_squares(const Rows& qkv, const JointNorms& norms, const Rows& mean_squares) override;
  void apply_joint_norms(const Rows& qkv, const JointNorms& norms, const Rows& mean_squares) override;

 private:
  /// Does nothing if the shape has no blocks.
  template <typename Arguments>
  void launch(void (*kernel)(Arguments), const LaunchShape& shape, const std::type_identity_t<Arguments>& arguments) {
    queue_.select();
    if (shape.blocks.x > 0) queue_.launcher().launch(kernel, shape, arguments);
  }

  GpuQueue& queue_;
};

}  // namespace tailrace::cuda
