#pragma once

#include <vector>

#include "base/thread_pool.h"
#include "cpu/scratch.h"
#include "cpu/vector/blocked_matrix.h"

namespace tailrace::cpu {

/// Shares a product's outputs among the threads.
class Linear {
 public:
  Linear(const Kernels& kernels, ThreadPool& pool) : kernels_(kernels), pool_(pool) {}

  ScratchSize scratch_size(const StepLimits& limits) const;
  void reserve(const StepLimits& limits) { scratch_ = Scratch(scratch_size(limits), pool_.threads()); }

  void run(const Rows& input, const BlockedMatrix& matrix, const Rows& output, const LinearOptions& options);

 private:
  ScratchSize scratch_size(int inputs, int rows) const;
  /// Writes the rows padded, and normed if there is a norm.
  void stage(const Rows& input, const Norm* norm, float* padded) const;
  void pack(const Rows& input, const Norm* norm);
  void multiply(const BlockedMatrix& matrix, const Rows& output, bool packed, const LinearOptions& options);

  const Kernels& kernels_;
  ThreadPool& pool_;
  Scratch scratch_;
  std::vector<int> task_starts_;
};

}  // namespace tailrace::cpu
