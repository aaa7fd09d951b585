#pragma once

#include "base/thread_pool.h"
#include "device/residual.h"

namespace tailrace::cpu {

class HostResidualOps final : public ResidualOps {
 public:
  explicit HostResidualOps(ThreadPool& pool) : pool_(pool) {}

  void add_normed(const Rows& term, const NormedSum& how, const Rows& sum) override;
  void cap_logits(const Rows& logits, float cap) override;
  void copy_columns(const Rows& from, int from_column, const Rows& to, int to_column, int columns) override;
  void gate_columns(const Rows& gates, const Rows& table, int first_column, const Rows& output) override;
  void replace_embedding_rows(const Batch& batch, int token, BatchRow* rows) override;
  void grow_queries(const Rows& qkv, int columns, const BatchRow* rows, const QueryGrowth& growth) override;
  void find_mean_squares(const Rows& qkv, const JointNorms& norms, const Rows& mean_squares) override;
  void apply_joint_norms(const Rows& qkv, const JointNorms& norms, const Rows& mean_squares) override;

 private:
  ThreadPool& pool_;
};

}  // namespace tailrace::cpu
